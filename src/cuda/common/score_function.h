/* A caller's own score function, which takes the place of all built-in score mods. Only kernels
 * that python/rapt/_flex compiles at run time have one. It defines score_function, and:
 *
 *   IS_LONG_FUNCTION      it stays in a loop, as a copy for each score would compile slowly
 *   HAS_STRAIGHT_INDICES  some are a query, a key or their distance, plus a number, and the
 *                         function is short enough for a second copy that does not clamp them
 *   HAS_SLOPES            it does more than add to the score, or has tracked loads
 *   TRACKED_LOADS         how many of its loads need gradients; 0 but in the pass for d_q
 *   SUM_ORDERS            the SumOrder of each of those
 *   SUMMED_LOADS          TRACKED_LOADS, or 0 if they are so many that all go BY_ELEMENT
 *   HEADS_ARE_ROWS        a thread's two rows may be of different heads
 *
 * The function is also given positions past the ends, whose results are not used. */
#pragma once

#if IS_LONG_FUNCTION
#define EACH_SCORE NO_UNROLL
#else
#define EACH_SCORE UNROLL
#endif

typedef struct Position {
    int32_t batch, head, query, key;
    int32_t query_offset, key_offset; /* constants, from the first score of the thread */
} Position;

typedef struct Logit {
    float value, slope;
    bool is_inside; /* each straight index lies within its tensor */
    /* The derivative by each tracked load's element, and that element's gradient. */
    float partials[TRACKED_LOADS + 1], *sums[TRACKED_LOADS + 1];
} Logit;

DEVICE Logit score_function(float score, Position at, bool is_inside);

/* Negative indices count from the end. Any other that is outside takes the last element. */
DEVICE uint32_t index_within(int32_t index, int64_t size) {
    const uint32_t wrapped = (uint32_t)index + (uint32_t)size, last = (uint32_t)size - 1;
    const uint32_t nearer = wrapped < last ? wrapped : last;
    return (uint32_t)index < nearer ? (uint32_t)index : nearer;
}

/* With the divisor's sign. */
DEVICE float real_remainder(float a, float b) {
    const float rest = fmodf(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

DEVICE float fast_tanh(float x) {
    const float near = tanh_near_zero(x), far = tanh_far_from_zero(x);
    return fabsf(x) > SERIES_LIMIT ? far : near;
}

/* Of a thread's first score. */
typedef struct Corner {
    int32_t row, column;
} Corner;

DEVICE Corner corner_of(const ScoreTile *tile) {
    const Corner corner = {(int32_t)opaque(tile->rows[0].position),
                           (int32_t)opaque(tile->first_key + quad_column())};
    return corner;
}

/* Both coordinates are the corner's plus a constant, so the compiler sees that a thread's two rows
 * share most of their distances between query and key, and whatever follows from those. */
DEVICE Position score_position(const ScoreTile *tile, Corner corner, int32_t i) {
    const Row own = tile->rows[HEADS_ARE_ROWS ? row_of(i) : 0];
    const int32_t down = HEADS_ARE_ROWS ? 0 : 8 * row_of(i), right = column_of(i);
    const int32_t row = (HEADS_ARE_ROWS ? own.position : corner.row) + down;
    const int32_t column = corner.column + right;
    const Position at = {tile->sequence_index,      own.head,
                         TRANSPOSED ? column : row, TRANSPOSED ? row : column,
                         TRANSPOSED ? right : down, TRANSPOSED ? down : right};
    return at;
}

/* A loop that is not unrolled needs arrays in memory, while the kernel's must stay in registers. */
DEVICE void copy_scores(float *to, const float *from) {
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        to[i] = from[i];
}

DEVICE Logit logit_of(float score, const ScoreTile *tile, Corner corner, int32_t i) {
    return score_function(score, score_position(tile, corner, i), false);
}

DEVICE void make_logits(float *scores, float *gradients, float scale, const ScoreTile *tile,
                        Corner corner, bool is_inside) {
    float logits[SCORE_COUNT], slopes[SCORE_COUNT];
    copy_scores(logits, scores);
    EACH_SCORE
        for (int32_t i = 0; i < SCORE_COUNT; i++) {
            const Logit logit =
                score_function(logits[i] * scale, score_position(tile, corner, i), is_inside);
            logits[i] = logit.value, slopes[i] = logit.slope;
        }
    copy_scores(scores, logits);
    UNROLL
    for (int32_t i = 0; gradients && i < SCORE_COUNT; i++)
        gradients[i] *= slopes[i];
}

/* Straight indices that are inside at a thread's four corners need no clamping between them. Each
 * load is then one instruction, rather than five. The pass for d_k loses more by the branch. */
DEVICE void apply_score_mods(float *scores, float *gradients, const Problem *p,
                             const Scaling *scaling, const ScoreTile *tile) {
    enum { CHECKS_CORNERS = HAS_STRAIGHT_INDICES && !TRANSPOSED };
    const Corner corner = corner_of(tile);
    const int32_t corners[] = {0, 2, SCORE_COUNT - 3, SCORE_COUNT - 1};
    bool is_inside = true;
    UNROLL
    for (int32_t i = 0; CHECKS_CORNERS && i < 4; i++)
        is_inside &= logit_of(0, tile, corner, corners[i]).is_inside;
    if (CHECKS_CORNERS && !warp_any(!is_inside))
        make_logits(scores, gradients, scaling->scale, tile, corner, true);
    else
        make_logits(scores, gradients, scaling->scale, tile, corner, false);
}

#if TRACKED_LOADS
/* The scores that read one element add up their shares of its gradient within the warp, as far as
 * the load's index shows which those are. */
typedef enum SumOrder { BY_ELEMENT, BY_ROW, BY_COLUMN, BY_DIAGONAL } SumOrder;

/* Sums by column or diagonal come in blocks of 8, of which a thread has two, as for scores. A
 * warp's diagonals start two blocks before its columns. */
enum { COLUMN_BLOCKS = TILE_KEYS / 8, SUM_BLOCKS = (COLUMN_BLOCKS + 2 + 7) / 8 * 8 };

/* Additions to one address queue up, so lanes that share a bucket first add up their shares. */
DEVICE void add_shares(float *sum, float share) {
    const uint32_t low = (uint32_t)(uintptr_t)sum, high = (uint32_t)((uintptr_t)sum >> 32);
    for (uint32_t waiting; (waiting = warp_ballot(share != 0));) {
        const int32_t leader = highest_bit(waiting);
        const bool joins = !((low ^ shuffle(low, leader)) | (high ^ shuffle(high, leader)));
        if ((warp_ballot(joins) & waiting) == 1U << leader) break;
        float total = joins ? share : 0;
        UNROLL
        for (int32_t mask = 1; mask < WARP; mask *= 2)
            total += shuffle_xor_float(total, mask);
        if (lane_index() == leader) atomic_add_float(sum, total);
        if (joins) share = 0;
    }
    if (share != 0) atomic_add_float(sum, share);
}

/* Quad n gets the total, over all quads, of terms[2 n]. Each round halves a lane's terms. */
DEVICE float total_over_quads(const float *terms) {
    float own[8];
    UNROLL
    for (int32_t n = 0; n < 8; n++)
        own[n] = terms[2 * n];
    UNROLL
    for (int32_t half = 4; half > 0; half /= 2) {
        const bool is_upper = lane_index() & 4 * half;
        UNROLL
        for (int32_t n = 0; n < half; n++)
            own[n] = (is_upper ? own[half + n] : own[n]) +
                     shuffle_xor_float(is_upper ? own[n] : own[half + n], 4 * half);
    }
    return own[0];
}

/* Quad r's sums lie r diagonals early. Rotating each block within the quad lines them up. */
DEVICE void line_up_diagonals(float *sums) {
    const int32_t lane = lane_index(), quad = lane / 4;
    UNROLL
    for (int32_t block = COLUMN_BLOCKS + 1; block >= 0; block--) {
        float sent[2];
        UNROLL
        for (int32_t i = 0; i < 2; i++) {
            const float earlier = block ? sums[2 * block - 2 + i] : 0;
            sent[i] = quad_column() + i < quad ? sums[2 * block + i] : earlier;
        }
        UNROLL
        for (int32_t i = 0; i < 2; i++) {
            const int32_t source = 4 * quad + (quad_column() + i + quad) % 8 / 2;
            const float own = (i + quad) % 2 ? sent[1] : sent[0];
            sums[2 * block + i] = float_from_bits(shuffle(bits_of_float(own), source));
        }
    }
}

DEVICE void add_sums(float *sums, int32_t load, SumOrder order, float fraction,
                     const ScoreTile *tile) {
    const Corner corner = corner_of(tile);
    UNROLL
    for (int32_t row = 0; order == BY_ROW && row < 2; row++) {
        const float total = quad_sum(sums[row]) * fraction;
        add_shares(logit_of(0, tile, corner, 2 * row).sums[load], quad_column() ? 0 : total);
    }
    if (order != BY_COLUMN && order != BY_DIAGONAL) return;
    if (order == BY_DIAGONAL) line_up_diagonals(sums);
    const int32_t early = order == BY_DIAGONAL ? 2 : 0;
    Position at = score_position(tile, corner, 0);
    at.query = (int32_t)shuffle(at.query, 0);
    UNROLL
    for (int32_t first = 0; first < COLUMN_BLOCKS + early; first += 8) {
        UNROLL
        for (int32_t i = 0; i < 2; i++) {
            at.key = corner.column + 8 * (first - early + lane_index() / 4) + i;
            add_shares(score_function(0, at, false).sums[load],
                       total_over_quads(sums + 2 * first + i) * fraction);
        }
    }
}

/* `products` and `centred` are what apply_score_mods was given. Each of a head's column slices
 * comes here with the same numbers, and so adds its `fraction`. */
DEVICE void add_load_gradients(const float *products, const float *centred, const float *weights,
                               float fraction, const Scaling *scaling, const ScoreTile *tile) {
    const SumOrder orders[] = {SUM_ORDERS};
    const Corner corner = corner_of(tile);
    float inputs[SCORE_COUNT], d_logits[SCORE_COUNT];
    float sums[SUMMED_LOADS + 1][2 * SUM_BLOCKS] = {{0}};
    copy_scores(inputs, products);
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        d_logits[i] = weights[i] != 0 && tile->rows[row_of(i)].real ? weights[i] * centred[i] : 0;
    EACH_SCORE
        for (int32_t i = 0; i < SCORE_COUNT; i++) {
            const Logit logit = logit_of(inputs[i] * scaling->scale, tile, corner, i);
            UNROLL
            for (int32_t load = 0; load < TRACKED_LOADS; load++) {
                const float share = d_logits[i] != 0 ? d_logits[i] * logit.partials[load] : 0;
                const int32_t block = i / 4 + (orders[load] == BY_DIAGONAL ? 1 - row_of(i) : 0);
                if (orders[load] != BY_ELEMENT)
                    sums[load][orders[load] == BY_ROW ? row_of(i) : 2 * block + i % 2] += share;
                else
                    add_shares(logit.sums[load], share * fraction);
            }
        }
    UNROLL
    for (int32_t load = 0; load < SUMMED_LOADS; load++)
        add_sums(sums[load], load, orders[load], fraction, tile);
}
#endif
