/* What the core asks of a backend and of a kind of device. */
#ifndef RAPT_CORE_BACKEND_H
#define RAPT_CORE_BACKEND_H

#include "core/text.h"
#include "tasks/task.h"

enum { WORKSPACE_ALIGNMENT = 256 };

/* All that a plan may know about the hardware. */
typedef struct Device {
    int32_t kind, index;
    int32_t architecture; /* a GPU's compute capability, such as 90; the CPU's instruction set */
    int32_t processors;   /* a GPU's multiprocessors; the CPU threads that the call may use */
    int64_t cache_bytes;  /* a GPU's L2 */
} Device;

/* What the caller lends to one run. */
typedef struct Resources {
    void *workspace; /* aligned to WORKSPACE_ALIGNMENT */
    void *stream;
    rapt_parallel_for parallel_for;
    void *pool;
} Resources;

typedef struct Plan {
    const char *kernel;
    int32_t variant; /* the backend's own numbering */
    int32_t tile_rows, tile_keys;
    int32_t key_splits;
    int32_t workers; /* blocks or threads */
    bool forgoes_counter;
    uint64_t workspace_bytes;
} Plan;

/* All but `run` are pure functions, which read no tensor's data. `run` is only given problems
 * with at least one query row; there may be no keys, and either width may be 0. */
typedef struct Backend {
    int32_t id;
    /* NULL if the backend can serve the problem, else the reason, to follow "<name>: ". */
    const char *(*refusal)(const Problem *, const Device *);
    void (*plan)(const Problem *, const Device *, Plan *);
    /* Covers every problem that is smaller in batch, sequences or lengths and that the backend
     * would accept, even if it refuses this one. */
    uint64_t (*workspace_bound)(const Problem *, const Device *);
    /* Appends whole lines about the plan. */
    void (*describe)(const Problem *, const Device *, const Plan *, Text *);
    rapt_status (*run)(const Problem *, const Device *, const Plan *, const Resources *);
    /* Optional. Like `refusal`, but forcing the backend overrides it. */
    const char *(*drawback)(const Problem *, const Device *);
    /* Optional. Drops the parts of a plan's workspace that serve speed alone. */
    void (*economise)(const Problem *, const Device *, Plan *);
} Backend;

typedef struct Backward {
    Problem problem;
    Gradients gradients;
    Device device;
    Resources resources; /* only for `run` */
} Backward;

/* As in Backend. `workspace` and `run` are only given problems with at least one query row. */
typedef struct BackwardBackend {
    int32_t id;
    const char *(*refusal)(const Backward *);
    uint64_t (*workspace)(const Backward *);
    rapt_status (*run)(const Backward *);
} BackwardBackend;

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
    const Backend *const *backends; /* best first, ended by NULL */
    const BackwardBackend *const *backward_backends;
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
    /* Optional. Fails for a valid problem that no backend but the reference should be given. */
    rapt_status (*check_problem)(const Problem *);
    /* Optional. Fails if memory that `name` points to is known not to be on the device. */
    rapt_status (*check_pointer)(const Device *, void *stream, const char *name, const void *);
} Platform;

extern const Platform rapt_cpu_platform;
extern const Platform rapt_cuda_platform;

#endif
