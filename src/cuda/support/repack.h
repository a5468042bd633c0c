/* Brings q, k and v into a layout that moves in aligned 16-byte vectors. */
#ifndef RAPT_CUDA_SUPPORT_REPACK_H
#define RAPT_CUDA_SUPPORT_REPACK_H

#include "core/arena.h"

/* Whether TMA and cp.async can read the view, which has `rows` rows of `width` elements. */
bool rapt_is_addressable(const View *view, int32_t rows, int32_t width);

/* Whether it also has 16-bit elements, and rows that end on a vector. */
bool rapt_is_in_vectors(const View *view, int32_t rows, int32_t width);

/* What a kernel asks of its inputs. With WHOLE_VECTORS, rows must also end on a vector. With
 * BF16X3_ROWS, floats become bfloat16 parts, each rapt_part_width wide. */
enum { ALIGNED_ROWS, WHOLE_VECTORS, BF16X3_ROWS };

int32_t rapt_part_width(const Problem *problem);

/* Points each input that the kernel cannot read at a copy in the arena, in q's dtype or in parts.
 * Broadcast batches and heads stay so. */
void rapt_place_copies(Problem *problem, uint32_t needs, Arena *arena);

/* A copy of a whole cache for each token would be a slow path, so it is an error instead. */
rapt_status rapt_check_cache_layout(const Problem *problem);

/* Fills the copies that rapt_place_copies made `placed` point at. */
rapt_status rapt_fill_copies(const Problem *given, const Problem *placed, const Device *device,
                             void *stream);

void rapt_describe_copies(const Problem *problem, uint32_t needs, Text *text);

#endif
