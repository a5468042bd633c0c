/* Brings 16-bit q, k and v into a layout that moves in aligned 16-byte vectors. */
#ifndef RAPT_CUDA_REPACK_H
#define RAPT_CUDA_REPACK_H

#include "core/arena.h"

/* Whether TMA and cp.async can read the view, which has `rows` rows of `width` elements. */
bool rapt_is_addressable(const View *view, int32_t rows, int32_t width);

/* Points each input that is not addressable at a copy in the arena. Broadcast batches and heads
 * stay so. With `whole_vectors`, rows must also end on a vector. */
void rapt_place_copies(Problem *problem, bool whole_vectors, Arena *arena);

/* Fills the copies that rapt_place_copies made `placed` point at. */
rapt_status rapt_fill_copies(const Problem *given, const Problem *placed, const Device *device,
                             void *stream);

void rapt_describe_copies(const Problem *problem, bool whole_vectors, Text *text);

#endif
