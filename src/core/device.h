#ifndef RAPT_CORE_DEVICE_H
#define RAPT_CORE_DEVICE_H

#include "core/backend.h"

/* Finds the device that a caller named, and the platform that drives it. */
rapt_status rapt_open_device(int32_t kind, int32_t index, Device *device,
                             const Platform **platform);

const Platform *rapt_platform_of(int32_t kind);

rapt_status rapt_run_task(const Device *device, void *stream, const Task *task);

static inline rapt_status enter_device(const Platform *platform, const Device *device,
                                       bool *state) {
    *state = false;
    return platform->enter ? platform->enter(device, state) : RAPT_OK;
}

/* Passes on the status of the work that was done on the device. */
static inline rapt_status leave_device(const Platform *platform, bool state, rapt_status status) {
    if (platform->leave) platform->leave(state);
    return status;
}

#endif
