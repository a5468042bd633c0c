/* Usage: measure_costs < SHAPES > TIMES. Times each of the planner's candidates for each shape on
 * the GPU, and adds their kernels, ways and microseconds to its line. */
#include "shape.h"
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#define NAME_OF(function) #function
#define CUDA(function, ...) \
    require(!((__typeof__(function) *)dlsym(driver, NAME_OF(function)))(__VA_ARGS__), #function)

static void *driver;
static CUstream stream;

static void require(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "%s failed: %s\n", what, rapt_last_error());
    exit(EXIT_FAILURE);
}

/* Each call takes the next stretch of a ring, so that nothing is found in the L2 cache. */
typedef struct Ring {
    CUdeviceptr start;
    uint64_t used;
} Ring;

#define RING_BYTES (UINT64_C(8) << 30)

static void *take(Ring *ring, uint64_t bytes) {
    if (ring->used + bytes > RING_BYTES) ring->used = 0;
    ring->used += round_up((int64_t)bytes, 1024);
    return (void *)(ring->start + ring->used - round_up((int64_t)bytes, 1024));
}

static Ring inputs, outputs;
static CUdeviceptr mask;
enum { MASK_BYTES = 64 << 20 };

/* Roughly normal bfloat16 numbers. In pairs they are such floats. */
static void fill_inputs(void) {
    static uint16_t numbers[(8 << 20) + 4104]; /* a period that no two tensors share */
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        const uint64_t bits = scramble(i + 1);
        numbers[i] = bf16_from_float(
            (float)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 48)) / 0x1p15F - 3);
    }
    CUDA(cuMemAlloc, &inputs.start, RING_BYTES);
    CUDA(cuMemAlloc, &outputs.start, RING_BYTES);
    CUDA(cuMemAlloc, &mask, MASK_BYTES);
    CUDA(cuMemcpyHtoD, inputs.start, numbers, sizeof numbers);
    for (uint64_t done = sizeof numbers; done < RING_BYTES; done *= 2)
        CUDA(cuMemcpyDtoD, inputs.start + done, inputs.start, min_i64(done, RING_BYTES - done));
}

/* Hides each sequence's last few keys, which is too few for any tile to be skipped. */
static void pad_keys(Shape s) {
    CUDA(cuMemsetD8, mask, 0, s.batch * s.keys);
    CUDA(cuMemsetD2D8, mask, s.keys, 1, s.keys - min_i64(s.keys / 8, 11), s.batch);
}

static CUgraphExec capture(const rapt_plan *plan, int32_t calls) {
    Arguments a = plan->arguments;
    a.args.stream = stream;
    a.args.workspace_bytes = with_alignment_room(plan->plan.workspace_bytes);
    outputs.used = 0;
    a.args.workspace = take(&outputs, a.args.workspace_bytes);
    CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
    while (calls--) {
        for (int32_t i = 0; i < count_operands(&a); i++) {
            rapt_tensor *t = (rapt_tensor *)tensor_of(&a, i);
            const bool written =
                rapt_operands[i].use == (a.gradients.size ? WRITTEN_BACKWARD : WRITTEN_FORWARD);
            if (t->dtype == RAPT_BOOL)
                t->data = (void *)mask;
            else if (t->dtype)
                t->data = take(written ? &outputs : &inputs,
                               t->shape[0] * t->stride[0] * dtype_bytes(t->dtype));
        }
        require(!rapt_run_plan(plan, &a, false), "a run");
    }
    CUgraph graph;
    CUgraphExec ready;
    CUDA(cuStreamEndCapture, stream, &graph);
    CUDA(cuGraphInstantiateWithFlags, &ready, graph, 0);
    CUDA(cuGraphDestroy, graph);
    return ready;
}

/* The best of three replays, each timed behind another graph, with rests against throttling. */
static double time_plan(const rapt_plan *plan, CUevent start, CUevent end) {
    const int32_t calls = clamp_to_i32((int64_t)(400 / plan->plan.time), 1, 24);
    CUgraphExec lead = capture(plan, calls), timed = capture(plan, calls);
    float best = INFINITY, milliseconds;
    for (int32_t i = 0; i < 3; i++) {
        CUDA(cuGraphLaunch, lead, stream);
        CUDA(cuEventRecord, start, stream);
        CUDA(cuGraphLaunch, timed, stream);
        CUDA(cuEventRecord, end, stream);
        CUDA(cuEventSynchronize, end);
        CUDA(cuEventElapsedTime, &milliseconds, start, end);
        best = fminf(best, milliseconds);
        if (plan->plan.time > 50) usleep((useconds_t)(1000 * fminf(milliseconds, 3)));
        if (milliseconds > 3) break;
    }
    CUDA(cuGraphExecDestroy, lead);
    CUDA(cuGraphExecDestroy, timed);
    return 1000.0 * best / calls;
}

int main(void) {
    require(!rapt_prepare(RAPT_CUDA, 0), "opening the GPU");
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    CUcontext context;
    CUevent start, end;
    CUDA(cuDevicePrimaryCtxRetain, &context, 0);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuStreamCreate, &stream, 0);
    CUDA(cuEventCreate, &start, 0);
    CUDA(cuEventCreate, &end, 0);
    fill_inputs();
    static rapt_plan plan;
    for (char line[LINE_BYTES]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        Shape shape;
        printf("%.*s", (int)(read_shape(line, &shape) - line), line);
        if (shape.overlay == KEY_MASK) pad_keys(shape);
        plan.arguments = arguments_of(shape, RAPT_CUDA);
        require(!rapt_open_plan(&plan), "validating");
        Candidate candidates[MOST_CANDIDATES];
        const int32_t count = rapt_find_candidates(&plan.request, candidates);
        double best = INFINITY;
        for (int32_t i = 0; i < count; i++)
            best = fmin(best, candidates[i].time);
        for (const Candidate *c = candidates; c < candidates + count; c++) {
            /* Geometries are many, and their estimates are close. */
            if (c->time >
                (c->family->is_auxiliary ? 1.5 * best + 1 : fmin(6 * best, 2.2 * best + 300)))
                continue;
            rapt_start_plan(&plan.plan);
            rapt_add_candidate(&plan.plan, &plan.request, c);
            printf(" %s %d %.2f", c->variant->name, way_of(c), time_plan(&plan, start, end));
        }
        printf("\n");
    }
    return 0;
}
