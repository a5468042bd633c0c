#include "torch_threads.h"

#include <dlfcn.h>

typedef void (*RangeTask)(int64_t begin, int64_t end, void *context);

/* From PyTorch's stable C interface. Both return 0 on success. */
static int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, RangeTask, void *);
static int32_t (*torch_get_num_threads)(uint32_t *count);

typedef struct Tasks {
    rapt_task task;
    void *argument;
} Tasks;

static void run_range(int64_t begin, int64_t end, void *context) {
    const Tasks *tasks = context;
    for (int64_t i = begin; i < end; i++)
        tasks->task(tasks->argument, (int32_t)i);
}

static void run_on_torch(void *pool, int32_t count, rapt_task task, void *argument) {
    torch_parallel_for(0, count, 1, run_range, &(Tasks){task, argument});
}

void borrow_torch_threads(int32_t *threads, rapt_parallel_for *parallel_for) {
    if (!torch_parallel_for) {
        void *library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
        if (!library) return;
        torch_get_num_threads = dlsym(library, "torch_get_num_threads");
        torch_parallel_for = dlsym(library, "torch_parallel_for");
    }
    uint32_t count;
    if (!torch_parallel_for || !torch_get_num_threads || torch_get_num_threads(&count)) return;
    *threads = (int32_t)count;
    *parallel_for = run_on_torch;
}
