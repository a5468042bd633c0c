/* A piece is 16 x 16 scores in shared memory, as a strip's rows by a block of keys. It lies as its
 * warp held it: pair j of lane l, which is word j of an A operand, is at 32 j + l. */
#pragma once

#include "cuda/sm80/fragments.h"

enum { PIECE_VECTORS = 16 * 16 / VECTOR_ELEMENTS };

#if ELEMENT_BYTES == 2

DEVICE void store_piece(Vector *piece, const float *scores) {
    const Fragment a = left_from_sums(scores);
    UNROLL
    for (int32_t j = 0; j < 4; j++)
        ((uint32_t *)piece)[j * WARP + lane_index()] = a.word[j];
}

DEVICE Fragment load_piece(const Vector *piece, bool transposed) {
    Fragment a;
    const uint32_t lane = lane_index();
    if (transposed)
        load_matrices_transposed(a.word, piece + lane % 8 + lane / 16 * 8 + lane / 8 % 2 * 16);
    else
        load_matrices(a.word, piece + lane);
    return a;
}

#else

DEVICE void store_piece(Vector *piece, const float *scores) {
    UNROLL
    for (int32_t j = 0; j < 4; j++) {
        const FloatPair pair = {{scores[2 * j], scores[2 * j + 1]}};
        ((FloatPair *)piece)[j * WARP + lane_index()] = pair;
    }
}

DEVICE Fragment load_piece(const Vector *piece, bool transposed) {
    const FloatPair *pairs = (const FloatPair *)piece;
    const uint32_t key = (uint32_t)lane_index() / 4;
    float scores[8];
    UNROLL
    for (int32_t i = 0; i < 8; i++)
        scores[i] =
            transposed
                ? pairs[(2 * row_of(i) + i / 4) * WARP + (quad_column() + i % 2) * 4 + key / 2]
                      .value[key % 2]
                : pairs[i / 2 * WARP + lane_index()].value[i % 2];
    return left_from_sums(scores);
}

#endif
