/* The sizes that the mma kernels and their plans share. */
#pragma once

enum { MMA_THREADS = 128 };

/* A kernel whose rows of Q and K have this many bytes takes any width, in column slices. */
enum { MMA_WIDEST_ROW_BYTES = 1024 };

/* Three tiles and a WorkTile. */
#define MMA_SHARED_BYTES(element_bytes, qk_width, v_width, rows, keys) \
    ((element_bytes) * (((rows) + (keys)) * (qk_width) + (keys) * (v_width)) + 48)

#define MMA_GRADIENT_SHARED_BYTES(element_bytes, width, rows, keys) \
    (2 * (element_bytes) * (width) * ((rows) + (keys)) + 16 * (keys) + 48)
