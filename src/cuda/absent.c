/* Stands for the CUDA platform in a build without GPU kernels. */
#include "core/device.h"

static rapt_status refuse(Device *device) {
    return FAIL(RAPT_NO_DEVICE, "this build of rapt has no GPU kernels; rebuild it with nvcc from "
                                "CUDA 12.4 or later on the PATH");
}

const Platform rapt_cuda_platform = {.open = refuse};
