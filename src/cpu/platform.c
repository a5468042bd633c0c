/* The CPU as a device. */
#include "reference/reference.h"

static rapt_status open_cpu(Device *device) {
    device->processors = 1;
    return RAPT_OK;
}

static rapt_status prepare(const Device *device) { return RAPT_OK; }

static void describe(const Device *device, Text *text) { rapt_append(text, "CPU"); }

static const Backend *const backends[] = {&rapt_host_reference, NULL};

const Platform rapt_cpu_platform = {backends, open_cpu, prepare, describe, NULL};
