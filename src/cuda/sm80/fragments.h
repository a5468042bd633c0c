/* A warp's 16 x 16 x 16 products with mma.sync, on 16-bit elements or on floats. Under FP8_KV the
 * tiles hold e4m3, which becomes fp16 in registers.
 *
 * A tile in shared memory has rows of `pitch` vectors, a multiple of 8, and keeps vector c of a row
 * at c ^ (row % 8). A block is 16 of its columns. */
#pragma once

#include "cuda/common/rows.h"

#if FP8_KV
typedef uint8_t Stored;
#else
typedef Element Stored;
#endif

enum { VECTOR_ELEMENTS = 16 / sizeof(Stored), BLOCK_VECTORS = 16 / VECTOR_ELEMENTS };

/* Four warps share values wider than 256, and each takes every fourth block. */
#define IS_WIDE (V_WIDTH > 256)
enum { COLUMN_WARPS = IS_WIDE ? 4 : 1 };

DEVICE int32_t column_warp(void) { return (int32_t)((uint32_t)warp_index() % COLUMN_WARPS); }
DEVICE int32_t own_block(int32_t i) { return i * COLUMN_WARPS | column_warp(); }

/* Also waits until every warp has finished with the tiles that it was reading. */
DEVICE void await_copies(void) {
    copy_async_commit();
    copy_async_wait(0);
    sync_block();
}

/* The part of the index that a constant `vector` leaves constant stands apart. */
DEVICE uint32_t swizzled(uint32_t pitch, uint32_t row, uint32_t vector) {
    return row * pitch + ((vector % 8) ^ (row % 8)) + vector / 8 * 8;
}

/* The lane's pointer for ldmatrix. `first_row` is a multiple of 8 and `vector` is even. */
DEVICE const Vector *matrix_row(const Vector *tile, uint32_t pitch, uint32_t first_row,
                                uint32_t vector, bool rows_first) {
    const uint32_t lane = lane_index(), inner = lane / 8 % 2, outer = lane / 16;
    const uint32_t row = lane % 8 + 8 * (rows_first ? inner : outer);
    return tile + swizzled(pitch, row, vector % 8 + (rows_first ? outer : inner)) +
           (first_row * pitch + vector / 8 * 8);
}

/* load_left gives A from 16 rows. load_right_rows gives B from the rows of its transpose, as of K,
 * and goes with load_left. load_right_columns gives B from its own rows, as of V, and goes with
 * left_from_sums. load_seen_columns is the same, with zeros in row quad_column() + n unless bit n
 * of `seen` is set. */
#if ELEMENT_BYTES == 2

typedef struct Fragment {
    uint32_t word[4];
} Fragment;

DEVICE Fragment left_from_words(const uint32_t *words) {
    const Fragment a = {{words[0], words[1], words[2], words[3]}};
    return a;
}

DEVICE Fragment load_left(const Vector *tile, int32_t pitch, int32_t first_row, int32_t block) {
    Fragment a;
    load_matrices(a.word, matrix_row(tile, pitch, first_row, 2 * block, true));
    return a;
}

#if FP8_KV

#ifdef CONVERTS_E4M3
#define E4M3_UNIT 1.0F
DEVICE uint32_t widen_e4m3(uint32_t bytes, int32_t half) {
    return convert_e4m3((uint16_t)(bytes >> 16 * half));
}
#else
/* The same bits, moved into fp16's fields, are the number over this. Adding 1 to NaN's carries into
 * the exponent. */
#define E4M3_UNIT 256.0F
DEVICE uint32_t widen_e4m3(uint32_t bytes, int32_t half) {
    const uint32_t spread = permute_bytes(bytes, half ? 0x3424 : 0x1404),
                   magnitudes = spread >> 1 & 0x3f803f80;
    return (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
}
#endif

DEVICE const Vector *byte_row(const Vector *tile, uint32_t pitch, uint32_t first_row,
                              uint32_t block) {
    return tile + swizzled(pitch, lane_index() % 16, block % 8) +
           (first_row * pitch + block / 8 * 8);
}

/* Lane c of a quad gets depths 4c to 4c + 3, so A must have the same. */
DEVICE Fragment load_right_rows(const Vector *tile, int32_t pitch, int32_t first_row,
                                int32_t block) {
    uint32_t bytes[2];
    load_two_matrices(bytes, byte_row(tile, pitch, first_row, block));
    const Fragment b = {{widen_e4m3(bytes[0], 0), widen_e4m3(bytes[0], 1), widen_e4m3(bytes[1], 0),
                         widen_e4m3(bytes[1], 1)}};
    return b;
}

/* The first 8 columns of B are the block's even ones, and the rest its odd ones. */
DEVICE Fragment load_right_columns(const Vector *tile, int32_t pitch, int32_t first_row,
                                   int32_t block) {
    uint32_t bytes[2];
    load_two_matrices_transposed(bytes, byte_row(tile, pitch, first_row, block));
    const uint32_t early = permute_bytes(bytes[0], 0x3120), late = permute_bytes(bytes[1], 0x3120);
    const Fragment b = {
        {widen_e4m3(early, 0), widen_e4m3(late, 0), widen_e4m3(early, 1), widen_e4m3(late, 1)}};
    return b;
}

#else

DEVICE Fragment load_right_rows(const Vector *tile, int32_t pitch, int32_t first_row,
                                int32_t block) {
    Fragment b;
    load_matrices(b.word, matrix_row(tile, pitch, first_row, 2 * block, false));
    return b;
}

DEVICE Fragment load_right_columns(const Vector *tile, int32_t pitch, int32_t first_row,
                                   int32_t block) {
    Fragment b;
    load_matrices_transposed(b.word, matrix_row(tile, pitch, first_row, 2 * block, true));
    return b;
}

#endif

DEVICE Fragment load_seen_columns(const Vector *tile, int32_t pitch, int32_t first_row,
                                  int32_t block, uint32_t seen) {
    Fragment b = load_right_columns(tile, pitch, first_row, block);
    UNROLL
    for (int32_t i = 0; i < 4; i++)
        b.word[i] &=
            (seen >> i % 2 * 8 & 1 ? 0xffff : 0) | (seen >> i % 2 * 8 & 2 ? 0xffff0000 : 0);
    return b;
}

DEVICE Fragment left_from_sums(const float *sums) {
    Fragment a;
    pack_floats(a.word, sums, 8);
    return a;
}

DEVICE void multiply(float *sums, const Fragment *a, const Fragment *b) {
    mma_16x8x16(sums, a->word, b->word);
    mma_16x8x16(sums + 4, a->word, b->word + 2);
}

#else

/* Each float is the sum of two TF32 numbers. Words 0 to 3 cover the first half of the depth. */
typedef struct Fragment {
    uint32_t high[8], low[8];
} Fragment;

DEVICE Fragment split_floats(const uint32_t *bits) {
    Fragment f;
    UNROLL
    for (int32_t i = 0; i < 8; i++) {
        f.high[i] = (bits[i] + 0x1000) & ~0x1fffU;
        f.low[i] = bits_of_float(float_from_bits(bits[i]) - float_from_bits(f.high[i]));
    }
    return f;
}

DEVICE Fragment left_from_words(const uint32_t *words) { return split_floats(words); }

DEVICE Fragment load_rows(const Vector *tile, int32_t pitch, int32_t first_row, int32_t block,
                          bool left) {
    uint32_t bits[8];
    load_matrices(bits, matrix_row(tile, pitch, first_row, 4 * block, left));
    load_matrices(bits + 4, matrix_row(tile, pitch, first_row, 4 * block + 2, left));
    return split_floats(bits);
}

DEVICE Fragment load_left(const Vector *tile, int32_t pitch, int32_t first_row, int32_t block) {
    return load_rows(tile, pitch, first_row, block, true);
}

DEVICE Fragment load_right_rows(const Vector *tile, int32_t pitch, int32_t first_row,
                                int32_t block) {
    return load_rows(tile, pitch, first_row, block, false);
}

/* These two take the depth in the order 0, 2, 4, 6, 1, 3, 5, 7, in which a thread has its sums.
 */
DEVICE Fragment load_seen_columns(const Vector *tile, int32_t pitch, int32_t first_row,
                                  int32_t block, uint32_t seen) {
    const uint32_t column = lane_index() / 4;
    uint32_t bits[8];
    UNROLL
    for (int32_t i = 0; i < 8; i++) {
        const uint32_t own =
            swizzled(pitch, quad_column() + i % 2, block % 2 * 4 + i / 2 % 2 * 2 + column / 4);
        bits[i] = tile[own + ((first_row + i / 4 * 8) * pitch + block / 2 * 8)].word[column % 4];
        if (!(seen >> (i / 4 * 8 + i % 2) & 1)) bits[i] = 0;
    }
    return split_floats(bits);
}

DEVICE Fragment left_from_sums(const float *sums) {
    uint32_t bits[8];
    UNROLL
    for (int32_t i = 0; i < 8; i++)
        bits[i] = bits_of_float(sums[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]);
    return split_floats(bits);
}

/* Tensor cores round sums towards zero, so they only get short ones. Q's low part comes first on
 * either side, so that every pass has the same scores. */
DEVICE void multiply(float *sums, const Fragment *a, const Fragment *b) {
    float part[8] = {0};
    UNROLL
    for (int32_t i = 0; i < 12; i++) {
        const int32_t term = i / 4, depth = i / 2 % 2 * 4, half = i % 2;
        mma_16x8x8(part + 4 * half, (term == TRANSPOSED ? a->low : a->high) + depth,
                   (term == !TRANSPOSED ? b->low : b->high) + depth + 2 * half);
    }
    UNROLL
    for (int32_t i = 0; i < 8; i++)
        sums[i] += part[i];
}

#endif

/* values += weights V, for `row_blocks` runs of 16 rows, each with `count` values a thread and
 * SCORE_COUNT weights. With `precise`, a second product adds what rounding the weights left out.
 * `seen` is load_seen_columns's, in a word for each 32 rows, or NULL for all. */
DEVICE void add_seen_rows(float *values, int32_t count, const float *weights, int32_t row_blocks,
                          const Vector *tile, int32_t pitch, bool precise, const uint32_t *seen) {
    UNROLL
    for (int32_t pass = 0; pass < (ELEMENT_BYTES == 2 && PRECISE ? 2 : 1); pass++) {
        if (pass && !precise) break;
        UNROLL
        for (int32_t key = 0; key < TILE_KEYS; key += 16) {
            Fragment a[2];
            UNROLL
            for (int32_t r = 0; r < row_blocks; r++) {
                const float *own = weights + r * SCORE_COUNT + key / 2;
                a[r] = left_from_sums(own);
#if ELEMENT_BYTES == 2
                if (pass) pack_remainders(a[r].word, a[r].word, own, 8);
#endif
            }
            UNROLL
            for (int32_t block = 0; block < count / 8; block++) {
                const Fragment b = load_seen_columns(tile, pitch, key, own_block(block),
                                                     seen ? seen[key / 32] >> key % 32 : ~0U);
                UNROLL
                for (int32_t r = 0; r < row_blocks; r++)
                    multiply(values + r * count + 8 * block, &a[r], &b);
            }
        }
    }
}

DEVICE void add_weighted_rows(float *values, int32_t count, const float *weights,
                              int32_t row_blocks, const Vector *tile, int32_t pitch, bool precise) {
    add_seen_rows(values, count, weights, row_blocks, tile, pitch, precise, NULL);
}

/* scores += (the first rows of `left`) (TILE_KEYS rows of `right`)^T, over whole rows. */
DEVICE void add_row_products(float *scores, int32_t row_blocks, const Vector *left,
                             const Vector *right, int32_t pitch) {
    UNROLL
    for (int32_t block = 0; block < pitch / BLOCK_VECTORS; block++) {
        Fragment a[2];
        UNROLL
        for (int32_t r = 0; r < row_blocks; r++)
            a[r] = load_left(left, pitch, 16 * r, block);
        UNROLL
        for (int32_t key = 0; key < TILE_KEYS; key += 16) {
            const Fragment b = load_right_rows(right, pitch, key, block);
            UNROLL
            for (int32_t r = 0; r < row_blocks; r++)
                multiply(scores + r * SCORE_COUNT + key / 2, &a[r], &b);
        }
    }
}
