/* Reads a run of 16 keys of a mask or a bias, as a bit for each that is visible. */
#pragma once

#include "cuda/common/lanes.h"

enum { RUN = 16, RUN_BIASED = 1 << RUN /* some element is neither 0 nor -inf */ };

/* A bit for each of four bytes that is not 0. */
DEVICE uint32_t nonzero_bytes(uint32_t word) {
    const uint32_t tops = (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080;
    return tops * 0x00204081 >> 28;
}

/* Takes a bias's bits, at the top of a word. */
DEVICE uint32_t classify_bias(uint32_t bits, int32_t dtype, int32_t position) {
    if (bits == (dtype == RAPT_FLOAT16 ? 0xfc000000 : 0xff800000)) return 0;
    return 1U << position | (bits << 1 ? RUN_BIASED : 0);
}

DEVICE uint32_t classify_element(const View *source, int64_t index, int32_t position) {
    if (source->dtype == RAPT_BOOL) return (uint32_t)load_bool(source, index) << position;
    const uint32_t bits = source->dtype == RAPT_FLOAT32
                              ? ((const uint32_t *)source->data)[index]
                              : (uint32_t)((const uint16_t *)source->data)[index] << 16;
    return classify_bias(bits, source->dtype, position);
}

DEVICE uint32_t classify_vectors(const Vector *vectors, int32_t dtype) {
    uint32_t run = 0;
    if (dtype == RAPT_BOOL) {
        const Vector bytes = vectors[0];
        UNROLL
        for (int32_t i = 0; i < 4; i++)
            run |= nonzero_bytes(bytes.word[i]) << 4 * i;
    } else if (dtype == RAPT_FLOAT32) {
        const Vector floats[4] = {vectors[0], vectors[1], vectors[2], vectors[3]};
        UNROLL
        for (int32_t i = 0; i < RUN; i++)
            run |= classify_bias(floats[i / 4].word[i % 4], dtype, i);
    } else {
        const Vector halves[2] = {vectors[0], vectors[1]};
        UNROLL
        for (int32_t i = 0; i < RUN; i++)
            run |= classify_bias(halves[i / 8].word[i / 2 % 4] >> i % 2 * 16 << 16, dtype, i);
    }
    return run;
}

DEVICE const char *address_of(const View *source, int64_t index) {
    return (const char *)source->data + index * (source->dtype == RAPT_BOOL      ? 1
                                                 : source->dtype == RAPT_FLOAT32 ? 4
                                                                                 : 2);
}

DEVICE uint32_t classify_run(const View *source, int64_t index, int32_t count) {
    const char *start = address_of(source, index);
    if (count == RUN && source->stride[COLUMN] == 1 && (uintptr_t)start % sizeof(Vector) == 0)
        return classify_vectors((const Vector *)start, source->dtype);
    /* All loads start before any is used. Those past `count` repeat the last. */
    uint32_t bits[RUN], run = 0;
#define READ_EACH(Type)                                                                \
    UNROLL                                                                             \
    for (int32_t i = 0; i < RUN; i++, index += i < count ? source->stride[COLUMN] : 0) \
    bits[i] = ((const Type *)source->data)[index]
    if (source->dtype == RAPT_BOOL) {
        READ_EACH(uint8_t);
        UNROLL
        for (int32_t i = 0; i < RUN; i++)
            run |= (uint32_t)(bits[i] != 0) << i;
        return run & low_bits(count);
    }
    if (source->dtype == RAPT_FLOAT32) {
        READ_EACH(uint32_t);
    } else {
        READ_EACH(uint16_t);
    }
#undef READ_EACH
    UNROLL
    for (int32_t i = 0; i < RUN; i++)
        run |= classify_bias(bits[i] << (source->dtype == RAPT_FLOAT32 ? 0 : 16), source->dtype, i);
    return run & (low_bits(count) | RUN_BIASED);
}

/* Of all the block's threads. `word` is in shared memory. */
DEVICE uint32_t block_or(uint32_t bits, uint32_t *word) {
    if (thread_index() == 0) *word = 0;
    sync_block();
    bits = warp_or(bits);
    if (lane_index() == 0) atomic_or(word, bits);
    sync_block();
    bits = *word;
    sync_block();
    return bits;
}
