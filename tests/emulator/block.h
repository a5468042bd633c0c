/* One running thread block: a fiber for each CUDA thread, and the state that they share. */
#pragma once

#include "cuda/runtime/types.h"

typedef struct EmulatedKernel {
    void (*body)(const void *params);
    int32_t threads;
} EmulatedKernel;

/* Work that the hardware does in the background. The emulator does it as late as it may. */
typedef struct Deferred {
    void *destination;
    const void *source;
    uint64_t a, b;
    int32_t n, dtype, group;
    bool accumulate, transposes_b, transposes_a;
} Deferred;

enum { QUEUE_CAPACITY = 512, MAX_STORES = 4 };

typedef struct Queue {
    Deferred entries[QUEUE_CAPACITY];
    int32_t count, committed_groups;
} Queue;

typedef struct Transfer {
    char *box; /* in shared memory */
    TensorMap map;
    Barrier *barrier; /* NULL for a store */
    int32_t coordinates[4];
} Transfer;

typedef struct Thread {
    void *stack_pointer;
    int32_t index;
    bool finished, fenced;
    int32_t store_count;
    Deferred bulk_add;
    const uint32_t *awaited; /* blocked while this word holds `unchanged` */
    uint32_t unchanged;
    const char *waits_for;
    void *operands; /* of the warp-wide operation that it has joined */
    Queue copies, products;
    Transfer stores[MAX_STORES];
} Thread;

typedef struct Rendezvous {
    uint32_t generation;
    int32_t arrived;
} Rendezvous;

/* Runs once for a warp, given its first lane. */
typedef void (*WarpOperation)(Thread *lanes);

typedef struct Warp {
    Rendezvous rendezvous;
    WarpOperation operation;
} Warp;

enum { MAX_THREADS = 1024, MAX_TRANSFERS = 8192 };

typedef struct Block {
    int32_t index, count, thread_count, shared_bytes;
    char *shared;
    bool has_waited; /* for the previous kernel */
    Rendezvous named_barriers[16];
    Warp warps[MAX_THREADS / WARP];
    int32_t transfer_count;
    Transfer transfers[MAX_TRANSFERS];
    Thread threads[MAX_THREADS];
} Block;

extern Block *running_block;
extern Thread *running_thread;

__attribute__((noreturn, format(printf, 1, 2))) void fault(const char *format, ...);
#define REQUIRE(condition, ...) ((condition) ? (void)0 : fault(__VA_ARGS__))

void run_grid(const char *name, const EmulatedKernel *kernel, int32_t blocks, int32_t shared_bytes,
              const void *params);

void await_change(const uint32_t *word, const char *what);
/* Returns true in the last thread to arrive, which does not wait. */
bool arrive(Rendezvous *rendezvous, int32_t threads, bool wait, const char *what);
/* Waits for all 32 lanes, which must name the same operation. */
void join_warp(WarpOperation operation, void *operands, const char *what);

/* Checks that the bytes lie in the block's shared memory, aligned to a power of two, and returns
 * their address there. */
uint32_t shared_offset(const void *pointer, int32_t bytes, int32_t alignment);

void defer(Queue *queue, Deferred work);
/* How many of the queue's first entries a wait that leaves `pending` groups must finish. */
int32_t count_due(const Queue *queue, int32_t pending);
void drop_first(Queue *queue, int32_t count);

/* What the emulated driver keeps in a tensor map. */
typedef struct MapFields {
    const char *data;
    uint64_t reserved; /* the host may change this word */
    uint64_t extents[4], strides[3];
    int32_t box_rows;
} MapFields;

void finish_transfer(const Transfer *transfer);
