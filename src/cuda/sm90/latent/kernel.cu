/* Attention on Hopper where V is K's first columns, as in latent attention (MLA), so that a row of
 * the cache is loaded once. Each multiprocessor has a persistent block of three warpgroups.
 *
 * A tile is 64 rows of a K/V head (common/decode_params.h), and a step takes it over 64 keys:
 *
 *   S = Q K^T     (64 x 576) (576 x 64), in fp32
 *   P = exp(S - maximum), rounded to 16 bits
 *   O += P V      (64 x 64) (64 x 512), in fp32
 *
 * O takes half of all registers, so two warpgroups share it. The adder has its left 384 columns.
 * The scorer has the other 128, and the left 384 columns of Q, which leaves shared memory room for
 * nearly three steps. In the first warpgroup one warp finds rows (finder.h) and three load them
 * (loader.h). A step is:
 *
 *   scorer                                        adder
 *   mask S[j]; weigh P[j]; decay O                O += P[j - 1] V[j - 1]
 *   start O += P[j] V[j]
 *   start the left part of S[j + 1]
 *   hand over P[j]                                decay O
 *   start the right part; await S[j + 1]          start O += P[j] V[j]
 *
 * P goes over late so that the adder's products run during the scorer's exponentials. An FP8 cache
 * is widened in shared memory; K's scale goes into the scores, and V's into the output. shared.h
 * has the table of the mbarriers, and schedule.h deals out the tiles. */
#include "cuda/common/epilogue.h"
#include "cuda/sm90/latent/finder.h"
#include "cuda/sm90/latent/loader.h"

enum { LOADER_REGISTERS = 40, SCORER_REGISTERS = 240, ADDER_REGISTERS = 224 };
enum { WEIGHT_WORDS = SCORE_COUNT / 2, LEFT_COUNT = LEFT_COLUMNS / 2 };

DEVICE int32_t group_thread(void) { return (int32_t)((uint32_t)thread_index() % WARPGROUP); }
DEVICE int32_t first_own_row(void) { return group_thread() / WARP * WARP_ROWS; }
DEVICE int32_t own_row(int32_t row) { return first_own_row() + lane_index() / 4 + 8 * row; }

DEVICE void store_split(const DecodeParams *params, const Work *work, int32_t row,
                        int32_t first_column, const float *values, int32_t count, FloatPair total,
                        float scale) {
    const int32_t quads = quads_in_row(&params->problem);
    const int64_t slot = (int64_t)work->slot * params->tile_rows + own_row(row);
    if (own_row(row) >= work->tile.rows) return;
    if (first_column == 0 && quad_column() == 0) params->partials.totals[slot] = total;
    FloatPair *pairs =
        (FloatPair *)(params->partials.values + slot * quads) + (first_column + quad_column()) / 2;
    const int32_t columns = 4 * quads - first_column - quad_column();
    const bool empty = total.value[1] == 0;
    UNROLL
    for (int32_t i = 2 * row; i < count; i += 4) {
        const FloatPair pair = {{empty ? 0 : values[i] * scale, empty ? 0 : values[i + 1] * scale}};
        if (column_of(i) < columns) pairs[column_of(i) / 2] = pair;
    }
}

/* Stores a thread's `count` values from `first_column` on, as results or as those of a split. */
DEVICE void store_results(const DecodeParams *params, const Work *work, int32_t first_column,
                          const float *values, int32_t count, FloatPair maxima, FloatPair sums) {
    const Problem *p = &params->problem;
    const DecodeTile *tile = &work->tile;
    const float scale = cache_scale(p, &p->v_scale, tile->sequence_index, tile->kv_head);
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const FloatPair total = {{maxima.value[row], sums.value[row]}};
        if (tile->splits > 1) {
            store_split(params, work, row, first_column, values, count, total, scale);
            continue;
        }
        const bool real = own_row(row) < tile->rows;
        const OutputRow out = output_row(p, tile, real ? own_row(row) : 0);
        const float factor = finish_row(params, tile, out, total.value[0], total.value[1],
                                        real && first_column == 0 && quad_column() == 0);
        const Destination to = {&p->out, out.index + first_column * p->out.stride[COLUMN],
                                real ? p->v_width - first_column : 0, factor * scale,
                                total.value[1] == 0};
        store_values(to, p->v_width, values, count, row);
    }
}

/* The ith 16 columns of a tile, as a K-major operand. */
DEVICE uint64_t column_block(const Vector *tile, int32_t i) {
    return descriptor(operand_at(tile) + i / 4 * SLAB_VECTORS + i % 4 * 2);
}

/* Its ith 16 rows, as an N-major one. */
DEVICE uint64_t rows_of(const Vector *tile, int32_t i) {
    return descriptor(operand_at(tile) + i * 16 * ROW_VECTORS);
}

/* ---- The scorer ---- */

typedef struct Scorer {
    uint32_t number, step; /* of its tiles and steps so far */
    bool needs_shaping;    /* of the step's scores: a cache's scale, or hidden keys */
    Totals totals;
    float scores[SCORE_COUNT], values[VALUE_COUNT];
    uint32_t q[LEFT_COLUMNS / 4], weights[WEIGHT_WORDS];
} Scorer;

DEVICE void start_left_scores(Scorer *s, Shared *shared) {
    const uint32_t n = s->step + s->number + 1;
    await_full(&shared->left, n, LEFT_STAGES);
    pin_words(s->q, LEFT_COLUMNS / 4);
    wgmma_fence();
    UNROLL
    for (int32_t i = 0; i < LEFT_COLUMNS / 16; i++)
        wgmma_held(TILE_KEYS, s->scores, s->q + 4 * i,
                   column_block(shared->left_tiles[n % LEFT_STAGES], i), i > 0);
    wgmma_commit();
}

DEVICE void start_right_scores(Scorer *s, Shared *shared) {
    await_full(&shared->right, s->step, RIGHT_STAGES);
    wgmma_fence();
    UNROLL
    for (int32_t i = 0; i < RIGHT_SLABS * SLAB_COLUMNS / 16; i++)
        wgmma_shared(TILE_KEYS, s->scores, column_block(shared->right_q, i),
                     column_block(shared->right_tiles[s->step % RIGHT_STAGES], i), true);
    wgmma_commit();
}

DEVICE bool hides_keys(const Visibility *step) {
    return warp_any(step->present != UINT64_MAX || step->differs_by_row);
}

/* Whatever can be done before this wait is off the path between two steps' products. */
DEVICE void await_scores(Scorer *s, const Problem *p, const Shared *shared) {
    s->needs_shaping = hides_keys(&shared->steps[s->step % RING]) || p->k.dtype == RAPT_FLOAT8_E4M3;
    wgmma_wait(0);
    pin_registers(s->scores, SCORE_COUNT);
    pin_registers(s->values, VALUE_COUNT);
}

/* A bit for each of the step's keys. */
DEVICE uint64_t keys_seen_by(const Problem *p, const DecodeTile *tile, int32_t row, int32_t first) {
    const Sequence *s = &tile->sequence;
    const int32_t position = position_of(p, tile, min_i32(row, tile->rows - 1));
    const Range keys = visible_keys(p, s, position, position);
    const bool in_tree = warp_any(first > max_i32(first_tree_key(p, s), 0) - TILE_KEYS);
    uint32_t words[VISIBILITY_WORDS];
    set_visibility(words, max_i32(keys.begin - first, 0), max_i32(keys.end - first, 0));
    uint64_t bits = words[0] | (uint64_t)words[1] << 32;
    NO_UNROLL
    for (int32_t i = 0; in_tree && i < SCORE_COUNT / 2; i++) {
        const int32_t column = i / 2 * 8 + i % 2;
        if (bits >> column & 1 &&
            tree_hides(p, s, tile->sequence_index, position, first + quad_column() + column))
            bits ^= (uint64_t)1 << column;
    }
    return bits;
}

DEVICE void hide_keys(Scorer *s, const Problem *p, const Shared *shared) {
    const Visibility *step = &shared->steps[s->step % RING];
    if (!hides_keys(step)) return;
    uint64_t bits[] = {UINT64_MAX, UINT64_MAX};
    NO_UNROLL
    for (int32_t row = 0; row < 2 && warp_any(step->differs_by_row); row++) {
        bits[0] = bits[1];
        bits[1] =
            keys_seen_by(p, &shared->work[s->number % RING].tile, own_row(row), step->first_key);
    }
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        bits[row] &= step->present >> quad_column();
        const uint32_t words[] = {(uint32_t)bits[row], (uint32_t)(bits[row] >> 32)};
        hide_scores(s->scores, row, words);
    }
}

DEVICE void weigh(Scorer *s, const DecodeParams *params, Shared *shared) {
    const float log2_unit = params->scaling.log2_unit;
    if (s->needs_shaping) {
        const Problem *p = &params->problem;
        const DecodeTile *tile = &shared->work[s->number % RING].tile;
        if (p->k.dtype == RAPT_FLOAT8_E4M3)
            scale_scores(s->scores,
                         cache_scale(p, &p->k_scale, tile->sequence_index, tile->kv_head));
        hide_keys(s, p, shared);
    }
    weigh_scores(s->scores, s->values, &s->totals, settle_maxima(&s->totals, s->scores, log2_unit),
                 log2_unit);
    pack_floats(s->weights, s->scores, SCORE_COUNT);
}

DEVICE void start_values(Scorer *s, const Shared *shared) {
    pin_words(s->weights, WEIGHT_WORDS);
    pin_registers(s->values, VALUE_COUNT);
    wgmma_fence();
    UNROLL
    for (int32_t i = 0; i < TILE_KEYS / 16; i++)
        wgmma_registers(128, s->values, s->weights + 4 * i,
                        rows_of(shared->right_tiles[s->step % RIGHT_STAGES], i), true);
    wgmma_commit();
    s->step++;
}

DEVICE FloatPair pair_of(const float *two) {
    const FloatPair pair = {{two[0], two[1]}};
    return pair;
}

/* Follows the wait for P V of the step before `s->step`. Sums count only with the last. */
DEVICE void hand_over(Scorer *s, Shared *shared, bool is_last) {
    release(&shared->right, s->step - 1, RIGHT_STAGES);
    await_empty(&shared->weights, s->step - 1, 1);
    UNROLL
    for (int32_t i = 0; i < TILE_KEYS / 16; i++)
        store_matrices(shared->weight_tile + matrix_index(TILE_ROWS, first_own_row(), i),
                       s->weights + 4 * i);
    if (quad_column() == 0) shared->maxima[group_thread() / 4] = pair_of(s->totals.maximum);
    if (quad_column() == 0 && is_last) shared->sums[group_thread() / 4] = pair_of(s->totals.sum);
    fence_async_proxy();
    arrive_as_warp(shared->weights.full);
}

DEVICE void score_tile(Scorer *s, const LatentParams *params, Shared *shared, uint32_t end) {
    UNROLL
    for (int32_t i = 0; i < LEFT_COLUMNS / 16; i++)
        load_matrices(s->q + 4 * i, shared->left_tiles[(s->step + s->number) % LEFT_STAGES] +
                                        matrix_index(TILE_ROWS, first_own_row(), i));
    sync_warp();
    release(&shared->left, s->step + s->number, LEFT_STAGES);
    s->totals = no_totals();
    UNROLL
    for (int32_t i = 0; i < VALUE_COUNT; i++)
        s->values[i] = 0;
    start_left_scores(s, shared);
    start_right_scores(s, shared);
    await_scores(s, &params->decode.problem, shared);
    for (;;) {
        weigh(s, &params->decode, shared);
        if (s->step + 1 == end) break;
        start_values(s, shared);
        start_left_scores(s, shared);
        wgmma_wait(1);
        hand_over(s, shared, false);
        start_right_scores(s, shared);
        await_scores(s, &params->decode.problem, shared);
    }
    start_values(s, shared);
    release(&shared->q, s->number, 1);
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        s->totals.sum[row] = quad_sum(s->totals.sum[row]);
    wgmma_wait(0);
    pin_registers(s->values, VALUE_COUNT);
    hand_over(s, shared, true);
    store_results(&params->decode, &shared->work[s->number % RING], LEFT_COLUMNS, s->values,
                  VALUE_COUNT, pair_of(s->totals.maximum), pair_of(s->totals.sum));
}

DEVICE void score(const LatentParams *params, Shared *shared) {
    Scorer s = {0};
    for (;; s.number++) {
        await_full(&shared->left, s.step + s.number, LEFT_STAGES);
        const uint32_t steps = shuffle(shared->work[s.number % RING].steps, 0);
        if (!steps) break;
        score_tile(&s, params, shared, s.step + steps);
    }
    await_empty(&shared->weights, s.step, 1);
    arrive_as_warp(shared->weights.full);
}

/* ---- The adder ---- */

DEVICE void decay_values(float *values, FloatPair old_maxima, FloatPair maxima, float log2_unit) {
    if (!warp_any(maxima.value[0] > old_maxima.value[0] || maxima.value[1] > old_maxima.value[1]))
        return;
    const float decay[] = {share_of(old_maxima.value[0], maxima.value[0], log2_unit),
                           share_of(old_maxima.value[1], maxima.value[1], log2_unit)};
    UNROLL
    for (int32_t i = 0; i < LEFT_COUNT; i++)
        values[i] *= decay[row_of(i)];
}

DEVICE void add_values(float *values, const Vector *weights, const Vector *keys) {
    pin_registers(values, LEFT_COUNT);
    wgmma_fence();
    UNROLL
    for (int32_t i = 0; i < 2 * TILE_KEYS / 16; i++)
        wgmma_mixed(192, values + i % 2 * LEFT_COUNT / 2, column_block(weights, i / 2),
                    rows_of(keys + i % 2 * LEFT_SLABS / 2 * SLAB_VECTORS, i / 2), true);
    wgmma_commit();
    wgmma_wait(0);
    pin_registers(values, LEFT_COUNT);
}

DEVICE void add(const LatentParams *params, Shared *shared) {
    for (uint32_t number = 0, step = 0;; number++) {
        await_full(&shared->weights, step, 1);
        const uint32_t end = step + shuffle(shared->work[number % RING].steps, 0);
        if (step == end) return;
        float values[LEFT_COUNT] = {0};
        FloatPair maxima = shared->maxima[group_thread() / 4];
        for (;;) {
            const uint32_t left = ++step + number;
            add_values(values, shared->weight_tile, shared->left_tiles[left % LEFT_STAGES]);
            release(&shared->left, left, LEFT_STAGES);
            if (step == end) break;
            release(&shared->weights, 0, 1);
            await_full(&shared->weights, step, 1);
            const FloatPair old_maxima = maxima;
            maxima = shared->maxima[group_thread() / 4];
            decay_values(values, old_maxima, maxima, params->decode.scaling.log2_unit);
        }
        const FloatPair sums = shared->sums[group_thread() / 4];
        sync_warp();
        release(&shared->weights, 0, 1);
        store_results(&params->decode, &shared->work[number % RING], 0, values, LEFT_COUNT, maxima,
                      sums);
    }
}

KERNEL(KERNEL_NAME, LatentParams, LATENT_THREADS, 1) {
    Shared *shared = (Shared *)shared_memory();
    const int32_t warp = (int32_t)shuffle(warp_index(), 0);
    if (warp == 0 && is_elected()) init_barriers(shared);
    if (warp == 1 && params.box_keys && is_elected()) prefetch_tensor_map(&params.k_map);
    pdl_wait();
    pdl_launch_dependents();
    survey_run(&params, warp, shared->surveys);
    sync_block();
    if (warp < GROUP_WARPS) {
        release_registers(LOADER_REGISTERS);
        if (warp < LOADERS)
            load(&params, shared, warp);
        else
            find(&params, shared);
    } else if (warp < 2 * GROUP_WARPS) {
        claim_registers(SCORER_REGISTERS);
        score(&params, shared);
    } else {
        claim_registers(ADDER_REGISTERS);
        add(&params, shared);
    }
}
