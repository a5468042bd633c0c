/* Attention for few queries: a block streams its unit's keys through a ring of stages. Its warps
 * divide the rows among them, or else each stage's keys, and join their sums at the end. */
#include "cuda/kernels/decode_units.h"
#include "cuda/kernels/scores.h"
#include "cuda/kernels/softmax.h"

enum { THREADS = WARP * KEY_WARPS * TILE_ROWS / 16 };
#include "cuda/kernels/tile_copies.h"

enum {
    PITCH = V_WIDTH / VECTOR_ELEMENTS,
    STAGE_KEYS = KEY_WARPS * TILE_KEYS,
    RESULT_PITCH = V_WIDTH / 4 + 2, /* in quads; spreads a warp's rows over the banks */
};

typedef struct Stage {
    Vector k[STAGE_KEYS * PITCH], v[STAGE_KEYS * PITCH];
} Stage;

typedef union Shared {
    Stage stages[DECODE_STAGES];
    struct {
        FloatQuad values[KEY_WARPS][TILE_ROWS][RESULT_PITCH];
        FloatPair totals[KEY_WARPS][TILE_ROWS];
    } results;
} Shared;

static_assert(sizeof(Shared) <= DECODE_STAGES * DECODE_STAGE_BYTES && KEY_GRAIN % STAGE_KEYS == 0,
              "");

DEVICE int32_t key_warp(void) { return warp_index() % KEY_WARPS; }
DEVICE int32_t thread_row(void) { return warp_index() / KEY_WARPS * 16 + lane_index() / 4; }

DEVICE Row unit_row(const Problem *p, const Unit *unit, int32_t row) {
    const int32_t real = min_i32(row, unit->rows - 1);
    const Row query = {position_of(p, unit, real), head_of(p, unit, real), row == real};
    return query;
}

DEVICE bool has_key_padding(const Problem *p) {
    return (p->mask.dtype && !p->mask.stride[ROW]) || (p->bias.dtype && !p->bias.stride[ROW]);
}

DEVICE void copy_stage(const Problem *p, const Unit *unit, Stage *stage, int32_t first_key) {
    const Sequence *s = &unit->sequence;
    const TileCopy k = {stage->k, STAGE_KEYS, PITCH, &p->k, unit->kv_head, 0, p->qk_width};
    const TileCopy v = {stage->v, STAGE_KEYS, PITCH, &p->v, unit->kv_head, 0, p->v_width};
    const int32_t present = unit->keys.end - first_key;
    if (!p->pages.dtype && !has_key_padding(p)) {
        copy_even_rows(k, s->k_batch, s->k_start + first_key, present);
        copy_even_rows(v, s->k_batch, s->k_start + first_key, present);
        return;
    }
    const int32_t row = placed_row(STAGE_KEYS);
    KeyPlace place = {-1, 0};
    if (row < present &&
        !hides_from_heads(p, s, unit->kv_head * p->group, p->group, first_key + row))
        place = locate_key(p, s, first_key + row);
    copy_placed_rows(k, place);
    copy_placed_rows(v, place);
}

/* Q goes from memory straight to registers, so it may have any layout. */
typedef struct Queries {
    uint32_t words[V_WIDTH / 16][2 * ELEMENT_BYTES];
} Queries;

DEVICE void load_queries(Queries *queries, const Problem *p, const Unit *unit, const Row *rows) {
    enum { PER_WORD = 4 / ELEMENT_BYTES };
    const int64_t stride = p->q.stride[COLUMN];
    const int32_t first = lane_index() % 4 * PER_WORD;
    const bool in_words =
        stride == 1 && ((uintptr_t)p->q.data / ELEMENT_BYTES | p->qk_width | p->q.stride[BATCH] |
                        p->q.stride[HEAD] | p->q.stride[ROW]) %
                               PER_WORD ==
                           0;
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const Element *q = (const Element *)p->q.data +
                           view_index(&p->q, unit->sequence.q_batch, rows[row].head,
                                      unit->sequence.q_start + rows[row].position, first);
        uint32_t words[PITCH] = {0};
        if (in_words) {
            UNROLL
            for (int32_t i = 0; i < PITCH; i++)
                if (first + i * VECTOR_ELEMENTS < p->qk_width)
                    words[i] = ((const uint32_t *)q)[4 * i];
        } else {
            UNROLL
            for (int32_t i = 0; i < PITCH * PER_WORD; i++) {
                const int32_t column = i / PER_WORD * VECTOR_ELEMENTS + i % PER_WORD;
                uint32_t bits = 0;
                if (first + column < p->qk_width) memcpy(&bits, q + column * stride, sizeof *q);
                words[i / PER_WORD] |= bits << i % PER_WORD * 16;
            }
        }
        UNROLL
        for (int32_t i = 0; i < PITCH; i++)
            queries->words[i / BLOCK_VECTORS][i % BLOCK_VECTORS * 2 + row] = words[i];
    }
}

DEVICE void score_keys(float *scores, const Queries *queries, const Vector *k) {
    UNROLL
    for (int32_t block = 0; block < V_WIDTH / 16; block++) {
        const Fragment a = left_from_words(queries->words[block]);
        UNROLL
        for (int32_t key = 0; key < TILE_KEYS; key += 16) {
            const Fragment b = load_right_rows(k, PITCH, key, block);
            multiply(scores + key / 2, &a, &b);
        }
    }
}

DEVICE void apply_mask(float *scores, int32_t row, const Problem *p, const Sequence *s, Row query,
                       int32_t first_key) {
    const int32_t keys = s->k_len - first_key - quad_column();
    const int64_t stride = opaque(p->mask.stride[COLUMN]);
    const int64_t start = view_index(&p->mask, s->q_batch, query.head, s->q_start + query.position,
                                     (int64_t)s->k_start + first_key + quad_column());
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        if (row_of(i) == row && column_of(i) < keys &&
            !load_bool(&p->mask, start + column_of(i) * stride))
            scores[i] = -INFINITY;
}

DEVICE void shape_scores(float *scores, const DecodeParams *params, const Unit *unit,
                         const Row *rows, int32_t first_key) {
    const Problem *p = &params->problem;
    const Sequence *s = &unit->sequence;
    const float factor = cap_scores(scores, &params->scaling);
    const Range common = visible_keys(p, s, s->q_len - 1, 0);
    if (!p->bias.dtype) scale_scores(scores, factor);
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        if (p->bias.dtype) add_bias(scores, row, factor, p, s, rows[row], first_key);
        if (p->alibi.dtype)
            add_alibi(scores, row, p, unit->sequence_index, s, rows[row], first_key);
        if (p->mask.dtype) apply_mask(scores, row, p, s, rows[row], first_key);
        if (first_key >= common.begin && common.end - first_key >= TILE_KEYS) continue;
        uint32_t words[VISIBILITY_WORDS];
        bound_visibility(words, p, s, rows[row].position, first_key);
        hide_scores(scores, row, words);
    }
}

DEVICE void share_results(Shared *shared, const float *values, const Totals *totals) {
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const FloatPair total = row_total(totals, row);
        if (quad_column() == 0) shared->results.totals[key_warp()][thread_row() + 8 * row] = total;
        FloatPair *pairs = (FloatPair *)shared->results.values[key_warp()][thread_row() + 8 * row];
        UNROLL
        for (int32_t i = 2 * row; i < VALUE_COUNT; i += 4) {
            const bool empty = total.value[1] == 0;
            const FloatPair pair = {{empty ? 0 : values[i], empty ? 0 : values[i + 1]}};
            pairs[(column_of(i) + quad_column()) / 2] = pair;
        }
    }
    sync_block();
}

DEVICE void store_results(const DecodeParams *params, const Unit *unit, const Shared *shared) {
    const int32_t quads = quads_in_row(&params->problem), quad = thread_index() % (V_WIDTH / 4);
    for (int32_t row = thread_index() / (V_WIDTH / 4); row < unit->rows && quad < quads;
         row += THREADS / (V_WIDTH / 4)) {
        Partial whole = no_partial();
        UNROLL
        for (int32_t warp = 0; warp < KEY_WARPS; warp++) {
            const FloatPair total = shared->results.totals[warp][row];
            const Partial part = {total.value[0], total.value[1],
                                  shared->results.values[warp][row][quad]};
            whole = warp ? join_partials(whole, part) : part;
        }
        if (unit->splits == 1) {
            store_result(&params->problem, unit, row, quad, whole);
            continue;
        }
        const int64_t slot = (int64_t)block_index() * TILE_ROWS + row;
        const FloatPair total = {{whole.maximum, whole.sum}};
        params->partials[slot * quads + quad] = whole.values;
        if (quad == 0) params->totals[slot] = total;
    }
}

KERNEL(KERNEL_NAME, DecodeParams, THREADS, 2) {
    const Problem *p = &params.problem;
    Shared *shared = (Shared *)shared_memory();
    await_previous_kernel();
    allow_next_kernel();
    const Unit unit = params.split_grains ? find_even_unit(&params) : find_ragged_unit(&params);
    if (params.units && thread_index() == 0) params.units[block_index()] = unit;
    if (!unit.splits) return;

    const int32_t steps =
        (int32_t)((uint32_t)(unit.keys.end - unit.keys.begin + STAGE_KEYS - 1) / STAGE_KEYS);
    const Row rows[2] = {unit_row(p, &unit, thread_row()), unit_row(p, &unit, thread_row() + 8)};
    Queries queries;
    load_queries(&queries, p, &unit, rows);
    float values[VALUE_COUNT] = {0};
    Totals totals = no_totals();
    NO_UNROLL
    for (int32_t step = 1 - DECODE_STAGES; step < steps; step++) {
        const int32_t ahead = step + DECODE_STAGES - 1;
        if (step >= 0) {
            copy_async_wait(DECODE_STAGES - 2);
            sync_block();
        }
        if (ahead < steps)
            copy_stage(p, &unit, &shared->stages[ahead % DECODE_STAGES],
                       unit.keys.begin + ahead * STAGE_KEYS);
        copy_async_commit();
        const int32_t offset = step * STAGE_KEYS + key_warp() * TILE_KEYS;
        if (step < 0 || offset >= unit.keys.end - unit.keys.begin) continue;

        const Stage *stage = &shared->stages[step % DECODE_STAGES];
        const int32_t first_key = unit.keys.begin + offset;
        float scores[SCORE_COUNT] = {0}, decay[2];
        score_keys(scores, &queries, stage->k + key_warp() * TILE_KEYS * PITCH);
        shape_scores(scores, &params, &unit, rows, first_key);
        if (weigh_scores(scores, &totals, LOG2_E, decay)) decay_values(values, decay);
        UNROLL
        for (int32_t row = 0; row < 2; row++)
            if (p->dropout_threshold)
                drop_weights(scores, row, p, &unit.sequence, rows[row], first_key);
        add_weighted_rows(values, VALUE_COUNT, scores, 1, stage->v + key_warp() * TILE_KEYS * PITCH,
                          PITCH, p->precise);
    }
    sync_block();
    share_results(shared, values, &totals);
    store_results(&params, &unit, shared);
}
