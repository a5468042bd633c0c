/* The arguments of the supporting kernels. */
#pragma once

#include "cuda/common/params.h"

enum { REPACK_THREADS = 256, MASK_THREADS = 256, SHARE_THREADS = 256 };

typedef enum CopyFormat { AS_HALVES, AS_FLOATS, AS_PARTS } CopyFormat;

/* Copies a tensor into dense rows, padded with zeros to `row_vectors`. AS_PARTS, each row is
 * FLOAT_PARTS such runs. */
typedef struct RepackParams {
    View source;
    Vector *destination;
    int32_t extent[4], row_vectors;
    CopyFormat format;
    bool is_cache; /* only the rows that the problem's sequences use are copied */
    Problem problem;
} RepackParams;

/* A matrix that the small layer's kernel reads into shared memory, as floats. An absent one is 0.
 */
typedef struct Staged {
    View view;
    int32_t rows, columns;
    int32_t offset; /* rows are `columns | 1` floats apart */
} Staged;

enum {
    STAGED_INPUTS = 0,
    STAGED_WEIGHTS = 3,
    STAGED_BIASES = 7,
    STAGED_COUNT = 11,
    SMALL_LAYER_THREADS = 384
};

typedef struct SmallLayerParams {
    Staged staged[STAGED_COUNT];
    View out, mask, bias;
    int32_t heads, width, left, right, shift;
    int32_t projected[3], scores; /* offsets in shared memory; the attention's output replaces Q */
    float scale;
} SmallLayerParams;

typedef struct MaskParams {
    TiledParams tiled;
    Problem forward; /* as tiled.problem may be transposed */
    int32_t tile_rows, tile_keys;
    /* The first thread blocks do these two jobs, and the rest classify cells and pack blocks. */
    int32_t seen_blocks, order_blocks;
    int32_t reordered, queues; /* see tile_order.h */
    bool transposed;
    bool runs_beside; /* the same launch for the other backward pass */
} MaskParams;

/* Times are in microseconds. */
typedef struct ShareParams {
    Problem whole;    /* with the sequences of both parts */
    int32_t *counter; /* the schedule's, and then the number of blocks that draw from it */
    int32_t most_short_queries, tile_rows, processors;
    float tile_time, prefilled_key_time; /* of one work tile, on one multiprocessor */
    float decoded_key_time;              /* of all K/V heads, at the memory's speed */
    float bus_filling_share; /* of the multiprocessors, that decoding needs to reach that speed */
} ShareParams;

SHARED_INLINE int64_t count_cells(const CellMask *s) {
    return (int64_t)s->extent[BATCH] * s->extent[HEAD] * s->row_cells * s->key_cells;
}
