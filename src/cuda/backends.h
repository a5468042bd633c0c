/* The backends that run on a GPU. */
#ifndef RAPT_CUDA_BACKENDS_H
#define RAPT_CUDA_BACKENDS_H

#include "core/backend.h"

extern const Backend rapt_decode_backend, rapt_hopper_backend, rapt_mma_backend;
extern const Backend rapt_gpu_reference;

extern const BackwardBackend rapt_hopper_backward, rapt_mma_backward;
extern const LayerBackend rapt_gpu_layers;

rapt_status rapt_launch_task(const Device *device, void *stream, const Task *task);

#endif
