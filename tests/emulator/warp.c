/* Operations that move data between the lanes of a warp. */
#include "ptx.h"

typedef struct Exchange {
    uint32_t given, lane, received;
} Exchange;

static Exchange *exchange_of(Thread *lanes, uint32_t lane) { return lanes[lane % WARP].operands; }

static void shuffle_lanes(Thread *lanes) {
    for (int32_t i = 0; i < WARP; i++)
        exchange_of(lanes, i)->received = exchange_of(lanes, exchange_of(lanes, i)->lane)->given;
}

uint32_t shuffle(uint32_t x, int32_t lane) {
    Exchange exchange = {x, lane};
    join_warp(shuffle_lanes, &exchange, "a shuffle");
    return exchange.received;
}

static void join_bits(Thread *lanes) {
    uint32_t bits = 0;
    for (int32_t i = 0; i < WARP; i++)
        bits |= exchange_of(lanes, i)->given;
    for (int32_t i = 0; i < WARP; i++)
        exchange_of(lanes, i)->received = bits;
}

uint32_t warp_or(uint32_t x) {
    Exchange exchange = {x};
    join_warp(join_bits, &exchange, "a vote");
    return exchange.received;
}

uint32_t warp_ballot(bool x) { return warp_or((uint32_t)x << thread_index() % WARP); }

typedef struct MatrixLoad {
    uint32_t *pairs;
    const uint16_t *row;
    bool transposed;
    int32_t count;
} MatrixLoad;

static uint32_t matrix_element(Thread *lanes, int32_t matrix, int32_t row, int32_t column) {
    const MatrixLoad *first = lanes->operands;
    const MatrixLoad *load = lanes[8 * matrix + (first->transposed ? column : row)].operands;
    return load->row[first->transposed ? row : column];
}

static void gather_matrices(Thread *lanes) {
    for (int32_t lane = 0; lane < WARP; lane++) {
        const MatrixLoad *load = lanes[lane].operands;
        shared_offset(load->row, sizeof(Vector), sizeof(Vector));
        for (int32_t i = 0; i < load->count; i++)
            load->pairs[i] = matrix_element(lanes, i, lane / 4, lane % 4 * 2) |
                             matrix_element(lanes, i, lane / 4, lane % 4 * 2 + 1) << 16;
    }
}

void load_matrices(uint32_t *pairs, const void *row) {
    join_warp(gather_matrices, &(MatrixLoad){pairs, row, false, 4}, "ldmatrix");
}

void load_matrices_transposed(uint32_t *pairs, const void *row) {
    join_warp(gather_matrices, &(MatrixLoad){pairs, row, true, 4}, "ldmatrix");
}

void load_two_matrices(uint32_t *pairs, const void *row) {
    join_warp(gather_matrices, &(MatrixLoad){pairs, row, false, 2}, "ldmatrix");
}

void load_two_matrices_transposed(uint32_t *pairs, const void *row) {
    join_warp(gather_matrices, &(MatrixLoad){pairs, row, true, 2}, "ldmatrix");
}

typedef struct MatrixStore {
    uint32_t *row;
    const uint32_t *pairs;
} MatrixStore;

static void scatter_matrices(Thread *lanes) {
    for (int32_t lane = 0; lane < WARP; lane++) {
        const MatrixStore *store = lanes[lane].operands;
        shared_offset(store->row, sizeof(Vector), sizeof(Vector));
        for (int32_t i = 0; i < 4; i++)
            store->row[i] =
                ((const MatrixStore *)lanes[lane % 8 * 4 + i].operands)->pairs[lane / 8];
    }
}

void store_matrices(void *row, const uint32_t *pairs) {
    join_warp(scatter_matrices, &(MatrixStore){row, pairs}, "stmatrix");
}
