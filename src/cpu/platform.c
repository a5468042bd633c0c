/* The CPU as a device: its instruction set and its threads. */
#include "cpu/platform.h"

#include "cpu/pool.h"
#include "cpu/processors.h"
#include "reference/reference.h"
#include <pthread.h>
#include <stdlib.h>

#define TASK_LANES 1
#define value_in_lane(x, lane) (x)
#include "tasks/run.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

static const CpuKernels *const instruction_sets[] = {&rapt_scalar_kernels, &rapt_avx2_kernels,
                                                     &rapt_avx512_kernels, &rapt_amx_kernels};

/* Linux must agree to save the tile registers, and may refuse. */
static bool may_use_amx(void) {
    enum { AMX_BF16_AND_TILE = 1 << 22 | 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    uint32_t a, b, c, d = 0;
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    return (d & AMX_BF16_AND_TILE) == AMX_BF16_AND_TILE && __builtin_cpu_supports("avx512bf16") &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

static bool is_supported(const CpuKernels *kernels) {
    if (kernels == &rapt_amx_kernels) return may_use_amx();
    if (kernels == &rapt_avx512_kernels)
        return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512vl");
    uint32_t a, b, c = 0, d;
    __get_cpuid(1, &a, &b, &c, &d);
    return __builtin_cpu_supports("avx2") && c & bit_FMA && c & bit_F16C;
}
#else
static const CpuKernels *const instruction_sets[] = {
    &rapt_scalar_kernels,
#ifdef __aarch64__
    &rapt_neon_kernels,
#endif
};

static bool is_supported(const CpuKernels *kernels) { return true; }
#endif

enum { SET_COUNT = sizeof instruction_sets / sizeof(const CpuKernels *) };

static int32_t best_set, thread_count;
static bool cap_is_known;

static void inspect_cpu(void) {
    const char *cap = getenv("RAPT_CPU_ISA");
    int32_t highest = SET_COUNT - 1;
    while (cap && *cap && highest >= 0 && strcmp(cap, instruction_sets[highest]->name) != 0)
        highest--;
    cap_is_known = highest >= 0;
    while (best_set < highest && is_supported(instruction_sets[best_set + 1]))
        best_set++;
    thread_count = rapt_most_threads();
}

static rapt_status open_cpu(Device *device) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, inspect_cpu);
    device->architecture = best_set;
    device->processors = thread_count;
    if (cap_is_known) return RAPT_OK;
    char names[64];
    Text text = {names, sizeof names, 0};
    for (int32_t i = 0; i < SET_COUNT; i++)
        rapt_append(&text, " %s", instruction_sets[i]->name);
    return INVALID("RAPT_CPU_ISA is \"%s\"; expected one of%s", getenv("RAPT_CPU_ISA"), names);
}

const CpuKernels *rapt_cpu_kernels(const Device *device, bool bf16_products) {
    const CpuKernels *best = instruction_sets[device->architecture];
    return best->bf16_only && !bf16_products ? instruction_sets[device->architecture - 1] : best;
}

static rapt_status prepare(const Device *device) {
    rapt_start_threads(device->processors);
    return RAPT_OK;
}

static void describe(const Device *device, Text *text) {
    const cpu_set_t cpus = rapt_allowed_cpus();
    rapt_append(text, "CPU with %s, %d threads", rapt_cpu_kernels(device, true)->name,
                clamp_to_i32(CPU_COUNT(&cpus), 1, device->processors));
}

static rapt_status run_task(const Device *device, void *stream, const Task *task) {
    for (int64_t row = 0; row < task->rows; row++)
        run_task_row(task, row, 0);
    return RAPT_OK;
}

static const Family *const families[] = {&rapt_cpu_forward,
                                         &rapt_reference_forward,
                                         &rapt_cpu_backward,
                                         &rapt_reference_backward,
                                         &rapt_cpu_tangent,
                                         &rapt_reference_tangent,
                                         NULL};

const Platform rapt_cpu_platform = {families, &rapt_cpu_layers,         run_task, open_cpu, prepare,
                                    describe, .append = rapt_cpu_append};
