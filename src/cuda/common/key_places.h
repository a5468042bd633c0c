/* Looks up a decode tile's keys in its list and in the page table. An entry is fetched a step
 * before it is needed and only checked on use, so that nothing waits for it. */
#pragma once

#include "cuda/common/decode_tiles.h"

/* Of an int32 or int64 table. */
typedef struct Entry {
    uint32_t low, high;
} Entry;

DEVICE Entry fetch_entry(const View *table, int64_t index) {
    const bool wide = table->dtype == RAPT_INT64;
    const uint32_t *words = (const uint32_t *)table->data + (wide ? 2 : 1) * index;
    Entry entry = {words[0], 0};
    if (wide) entry.high = words[1];
    return entry;
}

/* -1 unless it is in [0, end). */
DEVICE int32_t entry_below(Entry entry, int32_t end) {
    return entry.high || entry.low >= (uint32_t)end ? -1 : (int32_t)entry.low;
}

/* Slots past the tile's hold no key. */
DEVICE Entry fetch_listed_key(const Problem *p, const DecodeTile *work, int32_t position,
                              uint32_t slot) {
    const Sequence *s = &work->sequence;
    const Entry none = {UINT32_MAX, 0};
    if (slot >= (uint32_t)work->keys.end) return none;
    return fetch_entry(&p->indices, view_index(&p->indices, s->q_batch, work->kv_head,
                                               s->q_start + position, slot));
}

/* -1 if the entry is no key, or if the bounds or a tree hide it. */
DEVICE int32_t seen_listed_key(const Problem *p, const DecodeTile *work, int32_t position,
                               Entry entry) {
    const Range keys = visible_keys(p, &work->sequence, position, position);
    const int32_t key = entry_below(entry, keys.end);
    return key < keys.begin || tree_hides(p, &work->sequence, work->sequence_index, position, key)
               ? -1
               : key;
}

typedef struct PageEntry {
    Entry page;
    uint32_t row;
} PageEntry;

/* For a paged cache. */
DEVICE PageEntry fetch_page(const Problem *p, const Sequence *s, uint32_t key) {
    const uint32_t number = key / p->k_rows;
    const PageEntry entry = {
        fetch_entry(&p->pages, view_index(&p->pages, s->k_batch, number, 0, 0)),
        key - number * p->k_rows};
    return entry;
}

/* The same for any cache. A key of -1 has no place. */
DEVICE PageEntry fetch_place(const Problem *p, const Sequence *s, int32_t key) {
    const PageEntry unpaged = {{(uint32_t)s->k_batch, key < 0}, (uint32_t)s->k_start + key};
    return key >= 0 && p->pages.dtype ? fetch_page(p, s, key) : unpaged;
}

DEVICE KeyPlace place_of(const Problem *p, PageEntry entry) {
    const KeyPlace place = {entry_below(entry.page, p->k_batch), (int32_t)entry.row};
    return place;
}
