/* The reference backend on a GPU. A warp takes one query row: its lanes score 32 keys at a time,
 * then each sums every 32nd column of V. */
#include "cuda/runtime/types.h"
#include "reference/definition.h"

DEVICE double shuffle_double(double x, int32_t lane) {
    uint32_t words[2];
    memcpy(words, &x, sizeof x);
    words[0] = shuffle(words[0], lane);
    words[1] = shuffle(words[1], lane);
    memcpy(&x, words, sizeof x);
    return x;
}

DEVICE void attend_row(const Problem *p, const QueryRow *row, int32_t lane) {
    double values[MAX_WIDTH / WARP] = {0};
    RowTotal total = start_total(p, row);
    for (int64_t first = row->keys.begin; first < row->keys.end; first += WARP) {
        const int32_t count = (int32_t)min_i64(WARP, row->keys.end - first);
        const double own_score = lane < count ? score_of(p, row, (int32_t)first + lane) : 0;
        for (int32_t key = 0; key < count; key++) {
            double score = shuffle_double(own_score, key), decay;
            if (score == -INFINITY) continue;
            double weight =
                add_score(&total, score, &decay) * dropout_factor(p, row, (int32_t)first + key);
            KeyPlace place = locate_key(p, &row->sequence, (int32_t)first + key);
            for (int32_t i = lane; i < p->v_width; i += WARP)
                values[i / WARP] =
                    values[i / WARP] * decay + weight * cache_element(p, &p->v, row, place, i);
        }
    }
    for (int32_t i = lane; i < p->v_width; i += WARP)
        store_output(p, row, total, i, values[i / WARP]);
    if (lane == 0) store_lse(p, row, total);
}

KERNEL(KERNEL_NAME, Problem, WARPGROUP, 1) {
    const int32_t warps = WARPGROUP / WARP;
    pdl_wait();
    QueryRow row;
    for (int64_t number = (int64_t)block_index() * warps + thread_index() / WARP;
         number < row_numbers(&params); number += (int64_t)block_count() * warps)
        if (find_row(&params, number, &row)) attend_row(&params, &row, thread_index() % WARP);
}
