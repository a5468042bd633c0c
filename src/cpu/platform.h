#pragma once

#include "core/plan.h"
#include "cpu/job.h"

extern const Variant rapt_cpu_variants[];
extern const Family rapt_cpu_forward, rapt_cpu_backward, rapt_cpu_tangent;
extern const LayerBackend rapt_cpu_layers;

Tiling rapt_cpu_tiling(const Problem *problem, const Device *device);
void rapt_cpu_append(const Device *device, const Resources *resources, const Append *append);

/* How many threads a problem that is cut into `items` is worth. */
int32_t rapt_cpu_workers(const Problem *problem, const Device *device, int64_t items);

/* The best kernels for fp32 arithmetic, or with `bf16_products` those that multiply in bf16 if the
 * CPU has them. */
const CpuKernels *rapt_cpu_kernels(const Device *device, bool bf16_products);
