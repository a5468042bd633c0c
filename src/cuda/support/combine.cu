/* Combines KV splits, with a block for each DecodeTile. Each of a tile's blocks takes an equal
 * share of its columns, so all read as much, however many splits there are.
 *
 * The code that finds tiles from lengths would cost other calls 0.5 us, so it is only in a second
 * kernel, with RAGGED. */
#include "cuda/common/decode_tiles.h"

enum { IN_FLIGHT = 4 };

typedef struct Partial {
    float maximum, sum;
    FloatQuad values;
} Partial;

/* Each of `lanes` lanes adds up a run of splits, and a binary tree adds up the runs. So further
 * splits that saw no key change no bits. */
DEVICE Partial gather(const DecodeParams *params, const DecodeTile *work, int32_t number,
                      int32_t row, int32_t quad, int32_t lane, int32_t lanes) {
    const float unit_of_scores = params->scaling.log2_unit;
    const int32_t quads = quads_in_row(&params->problem);
    const int64_t leap = (int64_t)work->split_stride * params->tile_rows, /* to the next split */
        slot = (int64_t)number * params->tile_rows + row + (lane * IN_FLIGHT - work->split) * leap;
    const FloatPair *next_total = params->partials.totals + opaque(slot);
    const FloatQuad *next_part = params->partials.values + opaque(slot * quads + quad);
    const int64_t part_leap = opaque(leap * quads);
    Partial whole = {-INFINITY, 0, {{0}}};
    pdl_wait();
    NO_UNROLL
    for (int32_t left = work->splits; left > 0; left -= IN_FLIGHT * lanes) {
        FloatPair totals[IN_FLIGHT];
        FloatQuad parts[IN_FLIGHT];
        UNROLL
        for (int32_t i = 0; i < IN_FLIGHT; i++) {
            const FloatPair no_total = {{-INFINITY, 0}};
            const FloatQuad zeros = {{0}};
            totals[i] = lane * IN_FLIGHT + i < left ? next_total[i * leap] : no_total;
            parts[i] = lane * IN_FLIGHT + i < left ? next_part[i * part_leap] : zeros;
        }
        next_total += IN_FLIGHT * lanes * leap, next_part += IN_FLIGHT * lanes * part_leap;
        float maximum = whole.maximum;
        UNROLL
        for (int32_t i = 0; i < IN_FLIGHT; i++)
            maximum = fmaxf(maximum, totals[i].value[0]);
        for (int32_t mask = 1; mask < lanes; mask *= 2)
            maximum = fmaxf(maximum, shuffle_xor_float(maximum, mask));
        const float kept = share_of(whole.maximum, maximum, unit_of_scores);
        Partial next = {maximum, whole.sum * kept, {{0}}};
        add_share(&next.values, whole.values, kept);
        UNROLL
        for (int32_t i = 0; i < IN_FLIGHT; i++) {
            const float share = share_of(totals[i].value[0], maximum, unit_of_scores);
            next.sum = fmaf(totals[i].value[1], share, next.sum);
            add_share(&next.values, parts[i], share);
        }
        whole = next;
    }
    for (int32_t mask = 1; mask < lanes; mask *= 2) {
        whole.sum += shuffle_xor_float(whole.sum, mask);
        UNROLL
        for (int32_t i = 0; i < 4; i++)
            whole.values.value[i] += shuffle_xor_float(whole.values.value[i], mask);
    }
    return whole;
}

DEVICE void combine_share(const DecodeParams *params, const DecodeTile *work, int32_t number) {
    const Problem *p = &params->problem;
    const int32_t blocks = work->splits << params->combine_shift,
                  block = work->split << params->combine_shift |
                          (block_index() & ((1 << params->combine_shift) - 1));
    const int32_t quads = quads_in_row(p), share = (work->rows * quads + blocks - 1) / blocks;
    const int32_t end = min_i32((block + 1) * share, work->rows * quads);
    /* The lanes that share one quad. */
    int32_t lanes =
        min_i32(1 << highest_bit(2 * ((work->splits + IN_FLIGHT - 1) / IN_FLIGHT) - 1), WARP);
    if (params->combine_shift) /* long shares are better read along their rows */
        lanes = min_i32(lanes, max_i32(COMBINE_THREADS >> highest_bit(share), 1));
    int32_t first = block * share;
    do {
        const int32_t own = first + thread_index() / lanes,
                      real = min_i32(own, work->rows * quads - 1);
        const int32_t row = real / quads, quad = real % quads;
        OutputRow out = output_row(p, work, row);
        out.index = opaque(out.index);
        const Partial whole =
            gather(params, work, number, row, quad, thread_index() % lanes, lanes);
        if (own < end && thread_index() % lanes == 0)
            store_quad(params, out, quad, whole.values,
                       finish_row(params, work, out, whole.maximum, whole.sum, quad == 0));
        first += COMBINE_THREADS / lanes;
    } while (first < end);
}

KERNEL(KERNEL_NAME, DecodeParams, COMBINE_THREADS, 1) {
    pdl_launch_dependents();
    /* The lengths may be read at once, as the decode kernel has waited for their writer. */
    if (params.partials.tiles) pdl_wait();
    NO_UNROLL
    for (int32_t number = block_index() >> params.combine_shift;;
         number += block_count() >> params.combine_shift) {
        const DecodeTile work = RAGGED ? find_ragged_tile(&params, number, COMBINE_THREADS)
                                : params.partials.tiles ? params.partials.tiles[number]
                                                        : find_even_tile(&params);
        if (work.splits > 1) combine_share(&params, &work, number);
        if (!work.has_successor) break;
    }
    if (block_index() == 0)
        pdl_wait(); /* or a grid with nothing to combine could end before the one that it follows */
}
