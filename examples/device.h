/* Memory on the best device there is. A real program would call cudaMalloc and cudaMemcpy; these
 * examples open the driver themselves so that one build runs with and without a GPU. */
#pragma once

#include <rapt.h>

/* Prints and returns the rapt_device that the rest of these functions use. */
int32_t open_best_device(void);

/* Exits with rapt's sentence unless the status is RAPT_OK. */
void check(rapt_status status);

void *allocate(size_t bytes);
void release_all(void);
void copy_to_device(void *to, const void *from, size_t bytes);
void wait_for_device(void);

/* Dense tensors. Those that are random hold normal numbers with the given spread. */
rapt_tensor empty_tensor(int32_t dtype, int32_t rank, const int64_t *shape);
rapt_tensor random_tensor(int32_t dtype, int32_t rank, const int64_t *shape, float spread);

/* From (batch, length, heads, width) in memory to rapt's order of dimensions. */
rapt_tensor heads_first(rapt_tensor tensor);

/* The relative L2 distance of the first `count` elements in memory. */
double relative_error(const rapt_tensor *actual, const rapt_tensor *expected, size_t count);
