/* Simple jobs that are written once for both devices. A task is a number of independent rows, each
 * shared by TASK_LANES lanes: a warp on a GPU, and one thread on the host. */
#pragma once

#include "core/gradients.h"

/* `source` may broadcast. Without it, the view is zeroed. */
typedef struct Fill {
    View view, source;
    int32_t extent[4];
} Fill;

/* y = x weight^T + bias. x and y are (batch, 1, rows, columns); the weight's rows are its ROW. */
typedef struct Projection {
    View x, weight, bias, y;
    int32_t batch, rows, inputs, outputs;
} Projection;

typedef struct Merge {
    View outs[RAPT_MAX_MERGE_PARTS], lses[RAPT_MAX_MERGE_PARTS], out, lse;
    int32_t count, extent[4];
} Merge;

/* Of a thread of the GPU's merge kernel. */
enum { MERGED_COLUMNS = 4 };

SHARED_INLINE int32_t count_merge_lanes(const Merge *m) {
    return (m->extent[COLUMN] + MERGED_COLUMNS - 1) / MERGED_COLUMNS;
}

/* `cache` has the new tokens as its queries, and the caches as k and v, with their scales. */
typedef struct Append {
    Problem cache;
    View k, v, cos, sin, new_lengths, positions, slots;
    int32_t table_rows, pairs; /* of the rotary tables */
    bool interleaved;
} Append;

/* A new token, and the numbers that say where it goes. They may be out of range. */
typedef struct Token {
    Sequence sequence;
    int32_t sequence_index, row; /* the row of k, or -1 if there is no such token */
    int64_t key;                 /* its slot, or else its place in the sequence; -1 for none */
    int64_t position;            /* in the rotary tables */
} Token;

SHARED_INLINE int64_t token_numbers(const Problem *p) { return p->batch * query_slots(p, 1); }

/* Token `i` of a sequence, whose number is `index`. */
SHARED_INLINE Token token_of(const Append *a, Sequence s, int32_t index, int64_t batch, int32_t i) {
    const Problem *p = &a->cache;
    Token t = {s, index, -1, -1, -1};
    if (i >= s.q_len) return t;
    t.row = s.q_start + i;
    if (index < 0 || index >= p->sequences) return t;
    if (a->slots.dtype) {
        t.key = load_integer(&a->slots, view_index(&a->slots, batch, t.row, 0, 0));
    } else {
        const int64_t held = load_integer(&p->k_lengths, index * p->k_lengths.stride[0]);
        if (held >= 0 && held <= p->k_len) t.position = t.key = held + i;
    }
    if (a->positions.dtype)
        t.position = load_integer(&a->positions, view_index(&a->positions, batch, t.row, 0, 0));
    return t;
}

SHARED_INLINE Token find_token(const Append *a, int64_t number) {
    const Problem *p = &a->cache;
    const int64_t slots = query_slots(p, 1), batch = p->batch > 1 ? number / slots : 0;
    const QueryTile tile = query_tile_at(p, (int32_t)batch, number - batch * slots, 1);
    return token_of(a, sequence_at(p, tile.sequence), tile.sequence, batch, tile.first_row);
}

SHARED_INLINE bool has_position(const Append *a, const Token *t) {
    return a->pairs ? t->position >= 0 && t->position < a->table_rows
                    : t->key >= 0 || a->slots.dtype;
}

/* The batch is -1 if the token is skipped. */
SHARED_INLINE KeyPlace place_token(const Append *a, const Token *t) {
    const Problem *p = &a->cache;
    KeyPlace place = {-1, 0};
    if (t->key < 0 || t->key >= (a->slots.dtype ? (int64_t)p->k_batch * p->k_rows : p->k_len))
        return place;
    if (!a->slots.dtype) return locate_key(p, &t->sequence, (int32_t)t->key);
    place.batch = (int32_t)(t->key / p->k_rows);
    place.row = (int32_t)(t->key - (int64_t)place.batch * p->k_rows);
    return place;
}

SHARED_INLINE void store_new_length(const Append *a, int32_t sequence) {
    const Sequence s = sequence_at(&a->cache, sequence);
    const int32_t length = clamp_to_i32((int64_t)s.k_len + s.q_len, 0, a->cache.k_len);
    const int64_t index = sequence * a->new_lengths.stride[0];
    if (a->new_lengths.dtype == RAPT_INT32) ((int32_t *)a->new_lengths.data)[index] = length;
    if (a->new_lengths.dtype == RAPT_INT64) ((int64_t *)a->new_lengths.data)[index] = length;
}

static inline bool has_doubles(const Append *a) {
    const View *views[] = {&a->k,       &a->v,       &a->cos,       &a->sin, &a->cache.q,
                           &a->cache.k, &a->cache.v, &a->cache.out, NULL};
    for (const View **view = views; *view; view++)
        if ((*view)->dtype == RAPT_FLOAT64) return true;
    return false;
}

typedef struct Reference {
    Problem problem;
    Gradients gradients;
} Reference;

typedef enum TaskKind {
    TASK_FILL,
    TASK_PROJECT,
    TASK_MERGE,
    TASK_APPEND,
    TASK_ATTEND,
    TASK_QUERY_GRADIENT,
    TASK_KEY_GRADIENT,
    TASK_BIAS_GRADIENT,
    TASK_SINK_GRADIENT,
    TASK_TANGENT,
} TaskKind;

typedef struct Task {
    TaskKind kind;
    int64_t rows;
    union {
        Fill fill;
        Projection projection;
        Merge merge;
        Append append;
        Reference reference;
    };
} Task;

typedef struct RowPlace {
    int32_t batch, head, row;
} RowPlace;

SHARED_INLINE RowPlace place_of_row(int64_t number, int32_t heads, int32_t rows) {
    const RowPlace place = {(int32_t)(number / rows / heads), (int32_t)(number / rows % heads),
                            (int32_t)(number % rows)};
    return place;
}
