/* The entry points that describe the library and its devices. */

#include "core/plan.h"

int32_t rapt_version(void) { return RAPT_VERSION; }

const char *rapt_backend_name(int32_t backend) {
    static const char *const names[] = {"auto", "reference", "cpu", "hopper", "decode", "mma"};
    return (size_t)backend < sizeof names / sizeof *names ? names[backend] : NULL;
}

rapt_status rapt_open_device(int32_t kind, int32_t index, Device *device) {
    if (kind != RAPT_CPU && kind != RAPT_CUDA)
        return INVALID("device is %d; expected RAPT_CPU or RAPT_CUDA", kind);
    if (index < 0 || (kind == RAPT_CPU && index > 0))
        return INVALID("device_index is %d; expected %s", index,
                       kind == RAPT_CPU ? "0 for the CPU" : "0 or more");
    *device = (Device){kind == RAPT_CPU ? &rapt_cpu_platform : &rapt_cuda_platform, kind, index};
    return device->platform->open(device);
}

rapt_status rapt_run_task(const Device *device, void *stream, const Task *task) {
    if (!task->rows) return RAPT_OK;
    RETURN_ON_DEVICE(device, device->platform->run_task(device, stream, task));
}

rapt_status rapt_prepare(int32_t device, int32_t device_index) {
    Device opened;
    TRY(rapt_open_device(device, device_index, &opened));
    RETURN_ON_DEVICE(&opened, opened.platform->prepare(&opened));
}

// NOLINTNEXTLINE(readability-non-const-parameter): written through `line`
rapt_status rapt_describe_device(int32_t device, int32_t device_index, char *text,
                                 size_t capacity) {
    if (!text || !capacity) return INVALID("text is NULL or has capacity 0; expected a buffer");
    Device opened;
    TRY(rapt_open_device(device, device_index, &opened));
    Text line = {text, capacity, 0};
    opened.platform->describe(&opened, &line);
    const char *separator = "; backends: ";
    for (const Family *const *family = opened.platform->families; *family; family++) {
        if ((*family)->mode != MODE_FORWARD || (*family)->is_auxiliary ||
            !runs_on(*family, &opened))
            continue;
        rapt_append(&line, "%s%s", separator, rapt_backend_name((*family)->backend));
        separator = ", ";
    }
    return RAPT_OK;
}
