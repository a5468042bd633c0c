/* Schedules a block's fibers. A warp runs until it blocks; then another is picked at random.
 * Transfers land only when every warp is blocked. So missing waits show as wrong results. */
#include "block.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* Stacks are staggered, so that the lanes do not all compete for the same cache sets. */
enum { STACK_BYTES = (128 << 10) + 7 * 64, SAVED_REGISTERS = 6 };

Block *running_block;
Thread *running_thread;

static const char *kernel_name;
static const EmulatedKernel *running_kernel;
static const void *kernel_params;
static void *scheduler_stack;
static uint32_t lane_order; /* the running warp's i-th turn goes to lane i ^ lane_order */

void switch_stack(void **save, void *resume);
__asm__(".text\nswitch_stack:\n"
        "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");

void fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (running_block)
        fprintf(stderr, "emulator: %s, block %d, thread %d: ", kernel_name, running_block->index,
                running_thread->index);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    abort();
}

/* The first lane that can run, from that turn on, or NULL. */
static Thread *ready_lane(Thread *lanes, uint32_t turn) {
    for (uint32_t i = 0; i < WARP; i++) {
        Thread *lane = &lanes[(turn + i) % WARP ^ lane_order];
        if (!lane->finished && !(lane->awaited && *lane->awaited == lane->unchanged)) return lane;
    }
    return NULL;
}

/* Lanes hand over to each other directly: they wait in the same calls, so returns are predicted. */
void await_change(const uint32_t *word, const char *what) {
    Thread *own = running_thread;
    own->awaited = word;
    own->unchanged = *word;
    own->waits_for = what;
    const uint32_t lane = (uint32_t)own->index % WARP;
    Thread *next = ready_lane(own - lane, (lane ^ lane_order) + 1);
    if (next) running_thread = next;
    switch_stack(&own->stack_pointer, next ? next->stack_pointer : scheduler_stack);
}

bool arrive(Rendezvous *rendezvous, int32_t threads, bool wait, const char *what) {
    if (++rendezvous->arrived == threads) {
        *rendezvous = (Rendezvous){rendezvous->generation + 1, 0};
        return true;
    }
    if (wait) await_change(&rendezvous->generation, what);
    return false;
}

void join_warp(WarpOperation operation, void *operands, const char *what) {
    const int32_t number = running_thread->index / WARP;
    Warp *warp = &running_block->warps[number];
    REQUIRE(!warp->rendezvous.arrived || warp->operation == operation, "diverged at %s", what);
    warp->operation = operation;
    running_thread->operands = operands;
    if (arrive(&warp->rendezvous, WARP, true, what) && operation)
        operation(running_block->threads + number * WARP);
}

uint32_t shared_offset(const void *pointer, int32_t bytes, int32_t alignment) {
    const intptr_t offset = (intptr_t)pointer - (intptr_t)running_block->shared;
    REQUIRE(offset >= 0 && offset + bytes <= running_block->shared_bytes, "not in shared memory");
    REQUIRE(!(offset & (alignment - 1)), "a shared address is not aligned to %d", alignment);
    return (uint32_t)offset;
}

void defer(Queue *queue, Deferred work) {
    REQUIRE(queue->count < QUEUE_CAPACITY, "too many asynchronous operations are in flight");
    work.group = queue->committed_groups;
    queue->entries[queue->count++] = work;
}

int32_t count_due(const Queue *queue, int32_t pending) {
    int32_t due = 0;
    while (due < queue->count && queue->entries[due].group < queue->committed_groups - pending)
        due++;
    return due;
}

void drop_first(Queue *queue, int32_t count) {
    queue->count -= count;
    memmove(queue->entries, queue->entries + count, queue->count * sizeof *queue->entries);
}

__attribute__((no_sanitize("address"))) static void thread_main(void) {
    running_kernel->body(kernel_params);
    REQUIRE(!running_thread->products.count, "ended with a wgmma in flight");
    running_thread->finished = true;
    switch_stack(&running_thread->stack_pointer, scheduler_stack);
}

static void start_thread(Thread *thread, int32_t index) {
    static void *stacks[MAX_THREADS][STACK_BYTES / sizeof(void *)] __attribute__((aligned(16)));
    void **entry = stacks[index] + STACK_BYTES / sizeof(void *) - 2;
    *entry = (void *)thread_main;
    memset(thread, 0, offsetof(Thread, copies));
    thread->stack_pointer = entry - SAVED_REGISTERS;
    thread->index = index;
    thread->copies.count = thread->products.count = 0;
}

static uint32_t random_below(uint32_t limit) {
    static uint64_t state;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)((state >> 32) * limit >> 32);
}

static bool run_warp(Thread *lanes) {
    lane_order = random_below(WARP);
    bool ran = false;
    for (Thread *lane; (lane = ready_lane(lanes, 0)); ran = true) {
        running_thread = lane;
        switch_stack(&scheduler_stack, lane->stack_pointer);
    }
    return ran;
}

static void report_any_deadlock(const Block *block) {
    int32_t last_warp = -1;
    for (int32_t i = 0; i < block->thread_count; i++) {
        if (block->threads[i].finished || i / WARP == last_warp) continue;
        last_warp = i / WARP;
        fprintf(stderr, "warp %d waits for %s\n", last_warp, block->threads[i].waits_for);
    }
    REQUIRE(last_warp < 0, "deadlock");
}

static void run_block(Block *block) {
    const int32_t warps = block->thread_count / WARP;
    for (;;) {
        const uint32_t first = random_below(warps);
        bool ran = false;
        for (int32_t i = 0; i < warps && !ran; i++)
            ran = run_warp(block->threads + (first + i) % warps * WARP);
        if (ran) continue;
        if (!block->transfer_count) break;
        bool all_finished = true;
        for (int32_t i = 0; i < block->thread_count; i++)
            all_finished &= block->threads[i].finished;
        REQUIRE(!all_finished, "the block ended with a TMA load in flight");
        Transfer *transfer = &block->transfers[random_below(block->transfer_count)];
        finish_transfer(transfer);
        *transfer = block->transfers[--block->transfer_count];
    }
    report_any_deadlock(block);
}

void run_grid(const char *name, const EmulatedKernel *kernel, int32_t blocks, int32_t shared_bytes,
              const void *params) {
    static Block block;
    kernel_name = name;
    running_kernel = kernel;
    kernel_params = params;
    void *shared = NULL;
    bool has_waited = false;
    REQUIRE(!posix_memalign(&shared, 1024, shared_bytes + !shared_bytes), "out of memory");
    for (int32_t index = blocks - 1; index >= 0; index--) {
        memset(&block, 0, offsetof(Block, transfers));
        block.index = index;
        block.count = blocks;
        block.thread_count = kernel->threads;
        block.shared_bytes = shared_bytes;
        block.shared = memset(shared, 0xff, shared_bytes); /* NaN in every float dtype */
        for (int32_t i = 0; i < kernel->threads; i++)
            start_thread(&block.threads[i], i);
        running_block = &block;
        run_block(&block);
        has_waited |= block.has_waited;
    }
    /* Otherwise the kernel after it could overtake the one before it. */
    REQUIRE(has_waited, "no block waited for the previous kernel");
    running_block = NULL;
    free(shared);
}
