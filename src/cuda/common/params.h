/* Arguments that several kernels share, and those of the utility kernels. */
#ifndef RAPT_CUDA_COMMON_PARAMS_H
#define RAPT_CUDA_COMMON_PARAMS_H

#include "core/problem.h"
#include "cuda/runtime/types.h"

enum { REFERENCE_THREADS = 128, REPACK_THREADS = 256, BLOCK_MASK_THREADS = 256 };

/* Scores become weights as 2^((score - maximum) * log2_unit). Plain kernels leave them unscaled. */
typedef struct Scaling {
    float unit, log2_unit;
    float scale; /* for score_mods kernels: divided by the softcap, if there is one */
    float softcap;
} Scaling;

typedef enum CopyFormat { AS_HALVES, AS_FLOATS, AS_PARTS } CopyFormat;

/* Copies a tensor into dense rows, padded with zeros to `row_vectors`. AS_PARTS, each row is
 * FLOAT_PARTS such runs. */
typedef struct RepackParams {
    View source;
    Vector *destination;
    int32_t extent[4], row_vectors;
    CopyFormat format;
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

/* What a cell, the part of a mask or bias that one tile covers, may hold. */
enum { CELL_VISIBLE = 1, CELL_HIDDEN = 2, CELL_BIASED = 4 };
enum { MAX_CELL_ELEMENTS = 192 * 128 };

/* A mask or a bias, as flags for each cell and a bit for each element. Dimensions that the source
 * broadcasts have extent 1, or 32 for keys. Indices are clamped to the extents. */
typedef struct BlockMask {
    uint8_t *cells; /* (batch, head, row_cells, key_cells); NULL if there is no source */
    uint32_t *bits; /* (batch, head, row, words), set if visible; only for CELL_HIDDEN cells */
    int32_t extent[4];
    int32_t row_cells, key_cells, words;
} BlockMask;

typedef struct BlockMaskParams {
    View source;
    BlockMask summary;
    int32_t tile_rows, tile_keys;
    bool all_bits;    /* for packed sequences, whose tiles straddle cells */
    int32_t *counter; /* set to 0, if not NULL */
} BlockMaskParams;

#endif
