/* Joins the splits of the decode kernel, on the same grid. Each of a tile's blocks takes an equal
 * share of its columns, so all read as much, however many splits there are. */
#include "cuda/kernels/decode_units.h"

enum { IN_FLIGHT = 4 };

DEVICE Partial shuffle_partial(Partial own, int32_t mask) {
    Partial other = {shuffle_xor_float(own.maximum, mask), shuffle_xor_float(own.sum, mask)};
    UNROLL
    for (int32_t i = 0; i < 4; i++)
        other.values.value[i] = shuffle_xor_float(own.values.value[i], mask);
    return other;
}

/* Joins every `lanes`th split from `first` on. */
DEVICE Partial gather(const DecodeParams *params, const Unit *unit, int32_t row, int32_t quad,
                      int32_t first, int32_t lanes) {
    Partial whole = no_partial();
    for (; first < unit->splits; first += IN_FLIGHT * lanes) {
        Partial parts[IN_FLIGHT];
        UNROLL
        for (int32_t i = 0; i < IN_FLIGHT; i++) {
            const int32_t split = first + i * lanes;
            const int64_t slot =
                (int64_t)(block_index() + (split - unit->split) * unit->split_stride) *
                    params->tile_rows +
                row;
            parts[i] = no_partial();
            if (split >= unit->splits) continue;
            const FloatPair total = params->totals[slot];
            const Partial part = {total.value[0], total.value[1],
                                  params->partials[slot * quads_in_row(&params->problem) + quad]};
            parts[i] = part;
        }
        whole = join_partials(whole, join_partials(join_partials(parts[0], parts[1]),
                                                   join_partials(parts[2], parts[3])));
    }
    return whole;
}

KERNEL(KERNEL_NAME, DecodeParams, JOIN_THREADS, 1) {
    allow_next_kernel();
    if (params.units) await_previous_kernel();
    const Unit unit = params.units ? params.units[block_index()] : find_even_unit(&params);
    const int32_t quads = quads_in_row(&params.problem), splits = max_i32(unit.splits, 1);
    const int32_t share = (unit.rows * quads + splits - 1) / splits;
    const int32_t end = min_i32((unit.split + 1) * share, unit.rows * quads);
    const int32_t lanes = min_i32(1 << highest_bit(splits), WARP); /* that share one quad */
    await_previous_kernel();
    if (splits == 1) return;
    for (int32_t first = unit.split * share; first < end; first += JOIN_THREADS / lanes) {
        const int32_t own = first + thread_index() / lanes, row = own / quads, quad = own % quads;
        Partial whole =
            gather(&params, &unit, row, quad, own < end ? thread_index() % lanes : splits, lanes);
        for (int32_t mask = 1; mask < lanes; mask *= 2)
            whole = join_partials(whole, shuffle_partial(whole, mask));
        if (own < end && thread_index() % lanes == 0)
            store_result(&params.problem, &unit, row, quad, whole);
    }
}
