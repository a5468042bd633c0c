/* rapt_cache_append on the CPU. */
#include "cpu/platform.h"
#include "cpu/pool.h"

/* Moving an element takes about as long as so many multiply-adds. */
enum { WORK_PER_ELEMENT = 8 };

void rapt_cpu_append(const Device *device, const Resources *resources, const Append *a) {
    const Problem *p = &a->cache;
    const int64_t tokens = (int64_t)p->batch * p->q_len;
    const double elements =
        (double)p->kv_heads * (p->qk_width + p->v_width) + (double)p->heads * p->qk_width;
    AppendJob job = {
        a, rapt_threads_for(WORK_PER_ELEMENT * elements * (double)tokens, tokens, device)};
    rapt_run_tasks(resources, job.workers, rapt_cpu_kernels(device, false)->append, &job);
    for (int32_t i = 0; a->new_lengths.dtype && i < p->sequences; i++)
        store_new_length(a, i);
}
