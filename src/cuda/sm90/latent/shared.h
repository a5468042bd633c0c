/* The shared memory of the latent kernel, and the protocol that guards it. A row of Q or K is cut
 * into a left part, of 384 columns, and a right part, of 192.
 *
 *   pipe     filled by                                      released by
 *   sources  the finder: for a tile with its rows of Q,     the three loaders
 *            and then for each step with those of K
 *   left     two loaders, for each of those                 the scorer, once it holds that Q;
 *                                                           the adder, after P V
 *   right    the third loader, for each step                the scorer, after P V
 *   q        the same; the tile's first `right` covers it   the scorer, after the last Q K^T
 *   weights  the scorer, with P and the rows' totals        the adder, after P V
 *
 * Each also passes on what its filler has seen, down to the finder's rings of Work and of steps.
 * Those need no guard, as the pipes keep the finder within five tiles and four steps of the rest.
 */
#pragma once

#include "cuda/sm90/latent/params.h"
#include "cuda/sm90/pipeline.h"

enum {
    LOADERS = 3,
    LOADER_SLABS = 3,
    LEFT_SLABS = 2 * LOADER_SLABS,
    RIGHT_SLABS = LOADER_SLABS,
    LEFT_COLUMNS = LEFT_SLABS * SLAB_COLUMNS,
    SLAB_VECTORS = TILE_KEYS * ROW_VECTORS,
    SOURCE_STAGES = 2,
    LEFT_STAGES = 3,
    RIGHT_STAGES = 2,
    GROUP_WARPS = WARPGROUP / WARP,
};

typedef struct Work {
    DecodeTile tile;
    int32_t steps;   /* at least 1; 0 after the block's last tile */
    int32_t slot;    /* in the Partials */
    Range positions; /* of its rows */
    Range plain;     /* keys that all of its rows see */
} Work;

/* What hides a step's keys. */
typedef struct Visibility {
    uint64_t present; /* a bit for each key that some row sees */
    int32_t first_key;
    bool differs_by_row;
} Visibility;

typedef enum SourceKind { QUERY_ROWS, KEY_ROWS, KEY_BOXES, NO_MORE_ROWS } SourceKind;

/* Where a tile's row comes from. */
typedef union Source {
    uintptr_t address; /* 0 for a row of zeros */
    KeyPlace place;    /* for KEY_BOXES */
} Source;

/* Of a run of sequences, on the line of schedule.h. */
typedef struct Survey {
    uint32_t units, length;
    int32_t most_steps;
} Survey;

/* A block's way along that line. */
typedef struct Cursor {
    uint32_t share, even_extent; /* the latter is 0 if units differ */
    bool splits;
    uint32_t position, end;
    int32_t first_sequence; /* of the 32 that hold the position */
    uint32_t before;        /* the length of the line before those */
} Cursor;

typedef struct Shared {
    Vector left_tiles[LEFT_STAGES][LEFT_SLABS * SLAB_VECTORS];
    Vector right_tiles[RIGHT_STAGES][RIGHT_SLABS * SLAB_VECTORS];
    Vector right_q[RIGHT_SLABS * SLAB_VECTORS];
    Vector weight_tile[SLAB_VECTORS];
    FloatPair maxima[WARPGROUP / 4], sums[WARPGROUP / 4]; /* of a quad's two rows */
    Source rows[SOURCE_STAGES][TILE_KEYS];
    int32_t kinds[SOURCE_STAGES];
    Pipe sources, left, right, q, weights;
    Visibility steps[RING];
    Work work[RING];
    Survey surveys[LATENT_WARPS];
    Cursor cursor;
} Shared;

static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES && TILE_ROWS == 64 && TILE_KEYS == 64 &&
                  QK_WIDTH == LOADERS * LOADER_SLABS * SLAB_COLUMNS &&
                  V_WIDTH == LEFT_COLUMNS + 2 * VALUE_COUNT,
              "");

/* Each lane of a loader arrives for its copies, and one more time for the warp's boxes. */
DEVICE void init_barriers(Shared *shared) {
    init_pipe(&shared->sources, SOURCE_STAGES, 1, LOADERS);
    init_pipe(&shared->left, LEFT_STAGES, 2 * (WARP + 1), GROUP_WARPS);
    init_pipe(&shared->right, RIGHT_STAGES, WARP + 1, GROUP_WARPS);
    init_pipe(&shared->q, 1, 1, GROUP_WARPS);
    init_pipe(&shared->weights, 1, GROUP_WARPS, GROUP_WARPS);
    fence_async_proxy();
}

/* Publishes what the warp's lanes have stored. */
DEVICE void arrive_as_warp(Barrier *barrier) {
    sync_warp();
    if (lane_index() == 0) barrier_arrive(barrier);
}
