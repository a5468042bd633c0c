#include "cuda/runtime/tensor_map.h"

#include "cuda/runtime/driver.h"

bool rapt_is_addressable(const View *view, int32_t rows, int32_t width) {
    if ((uintptr_t)view->data % sizeof(Vector)) return false;
    if (width > 1 && view->stride[COLUMN] != 1) return false;
    if (rows > 1 && view->stride[ROW] == 0) return false;
    for (int32_t i = BATCH; i <= ROW; i++)
        if (view->stride[i] * dtype_bytes(view->dtype) % 16 || (uint64_t)view->stride[i] >> 39)
            return false;
    return true;
}

bool rapt_is_in_vectors(const View *view, int32_t rows, int32_t width) {
    return dtype_bytes(view->dtype) == 2 && width % 8 == 0 &&
           rapt_is_addressable(view, rows, width);
}

static rapt_status encode(TensorMap *map, const View *view, const int32_t extent[4],
                          int32_t box_rows, bool wide_reads) {
    cuuint64_t extents[4] = {extent[COLUMN]}, strides[3], span = 2UL * extent[COLUMN];
    for (int32_t i = 1; i < 4; i++) {
        const int64_t stride = view->stride[COLUMN - i];
        extents[i] = stride ? extent[COLUMN - i] : 1;
        strides[i - 1] = stride ? 2 * (uint64_t)stride : sizeof(Vector);
        span += (extents[i] - 1) * strides[i - 1];
    }
    const cuuint32_t box[] = {64, box_rows, 1, 1}, steps[] = {1, 1, 1, 1};
    const CUtensorMapL2promotion promotion =
        wide_reads ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    TRY(DRIVER_CALL(cuTensorMapEncodeTiled, (CUtensorMap *)map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
                    view->data, extents, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                    CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    /* Drivers up to CUDA 13.1 may set a bit that is only valid for larger tensors. */
    if (rapt_driver.version <= 13010 && span < 128 << 10) map->opaque[1] &= ~(UINT64_C(1) << 21);
    return RAPT_OK;
}

/* All that a map depends on, without padding. */
typedef struct MapKey {
    const void *data;
    int64_t stride[3];
    int32_t extent[4], box_rows, wide_reads;
} MapKey;

typedef struct KnownMap {
    MapKey key;
    uint64_t words[sizeof(TensorMap) / sizeof(uint64_t)];
} KnownMap;

enum { KNOWN_MAPS = 8 };

/* Encoding is a good part of a small call, and allocators hand out the same addresses again. */
rapt_status rapt_encode_tensor_map(TensorMap *map, const View *view, const int32_t extent[4],
                                   int32_t box_rows, bool wide_reads) {
    static _Thread_local struct {
        KnownMap maps[KNOWN_MAPS];
        uint32_t oldest;
    } known;
    const MapKey key = {view->data,
                        {view->stride[BATCH], view->stride[HEAD], view->stride[ROW]},
                        {extent[BATCH], extent[HEAD], extent[ROW], extent[COLUMN]},
                        box_rows,
                        wide_reads};
    for (const KnownMap *one = known.maps; one < known.maps + KNOWN_MAPS; one++) {
        if (memcmp(&one->key, &key, sizeof key) != 0) continue;
        memcpy(map, one->words, sizeof *map);
        return RAPT_OK;
    }
    TRY(encode(map, view, extent, box_rows, wide_reads));
    KnownMap *slot = &known.maps[known.oldest++ % KNOWN_MAPS];
    slot->key = key;
    memcpy(slot->words, map, sizeof *map);
    return RAPT_OK;
}

rapt_status rapt_encode_output_map(TensorMap *map, const View *view, const int32_t extent[4],
                                   bool *encoded) {
    *encoded = rapt_is_in_vectors(view, extent[ROW], extent[COLUMN]);
    return *encoded ? rapt_encode_tensor_map(map, view, extent, WARP_ROWS, false) : RAPT_OK;
}

rapt_status rapt_encode_bias_map(TensorMap *map, const Problem *p, int32_t box_rows) {
    return rapt_encode_tensor_map(
        map, &p->bias, (int32_t[]){p->batch, p->heads, p->q_len, p->k_len}, box_rows, false);
}
