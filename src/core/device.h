#ifndef RAPT_CORE_DEVICE_H
#define RAPT_CORE_DEVICE_H

#include "core/backend.h"

/* Finds the device that a caller named, and the platform that drives it. */
rapt_status rapt_open_device(int32_t kind, int32_t index, Device *device,
                             const Platform **platform);

#endif
