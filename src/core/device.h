/* What the core asks of a kind of device. */
#pragma once

#include "core/task.h"
#include "core/text.h"

enum { WORKSPACE_ALIGNMENT = 256 };

/* All that a plan may know about the hardware. */
typedef struct Device {
    const struct Platform *platform;
    int32_t kind, index;
    int32_t architecture; /* a GPU's compute capability, such as 90; the CPU's instruction set */
    int32_t processors;   /* a GPU's multiprocessors; the CPU threads that the call may use */
    int64_t cache_bytes;  /* a GPU's L2 */
    int32_t shared_bytes; /* the most that a block can have, which is about a multiprocessor's */
    const struct Costs *costs; /* what a GPU's families estimate their times from */
} Device;

/* What the caller lends to one run. */
typedef struct Resources {
    void *workspace; /* aligned to WORKSPACE_ALIGNMENT */
    void *stream;
    rapt_parallel_for parallel_for;
    void *pool;
} Resources;

enum { INTO_Q, INTO_K, INTO_V, INTO_OUT, PROJECTIONS };

/* The problem's q, k, v and out are the projections' results and the last one's input. */
typedef struct Layer {
    Problem problem;
    Projection projections[PROJECTIONS];
} Layer;

typedef struct LayerBackend {
    /* Optional: whether `run_whole` takes the layer. It reads no view of the intermediate results.
     */
    bool (*is_small)(const Layer *);
    rapt_status (*run_whole)(const Layer *, const Device *, void *stream);
    uint64_t (*projection_workspace)(const Device *);
    rapt_status (*project)(const Projection *, const Device *, const Resources *);
} LayerBackend;

typedef struct Platform {
    const struct Family *const *families; /* ended by NULL; see plan.h */
    const LayerBackend *layers;
    rapt_status (*run_task)(const Device *, void *stream, const Task *);
    /* Fills in a device whose kind and index are set. Cheap after the first time. */
    rapt_status (*open)(Device *);
    rapt_status (*prepare)(const Device *);
    /* Appends the device's name and size, with no newline. */
    void (*describe)(const Device *, Text *);
    /* Optional. These bracket all work on the device; `leave` gets what `enter` left in `state`. */
    rapt_status (*enter)(const Device *, bool *state);
    void (*leave)(bool state);
    /* Optional. Fails if memory that `name` points to is known not to be on the device. */
    rapt_status (*check_pointer)(const Device *, const char *name, const void *);
    /* Optional. A faster way than `run_task`, for an append without doubles. */
    void (*append)(const Device *, const Resources *, const Append *);
} Platform;

extern const Platform rapt_cpu_platform, rapt_cuda_platform;

/* Finds the device that a caller named. */
rapt_status rapt_open_device(int32_t kind, int32_t index, Device *device);

rapt_status rapt_run_task(const Device *device, void *stream, const Task *task);

/* Returns from the function, with the status of work that needs the device to be current. */
#define RETURN_ON_DEVICE(device, work)                                \
    do {                                                              \
        const Platform *platform_ = (device)->platform;               \
        bool state_ = false;                                          \
        if (platform_->enter) TRY(platform_->enter(device, &state_)); \
        const rapt_status done_ = (work);                             \
        if (platform_->leave) platform_->leave(state_);               \
        return done_;                                                 \
    } while (0)
