#ifndef RAPT_CPU_PLATFORM_H
#define RAPT_CPU_PLATFORM_H

#include "cpu/job.h"

extern const Backend rapt_cpu_backend;

/* The best kernels for fp32 arithmetic, or with `bf16_products` those that multiply in bf16 if the
 * CPU has them. */
const CpuKernels *rapt_cpu_kernels(const Device *device, bool bf16_products);

#endif
