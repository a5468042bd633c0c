/* Asynchronous copies and mbarriers. A destination holds NaN from the start of a copy to its end.
 */
#include "ptx.h"

void copy_async(void *destination, const void *source, bool present) {
    shared_offset(destination, sizeof(Vector), sizeof(Vector));
    REQUIRE(!present || (uintptr_t)source % sizeof(Vector) == 0, "cp.async is misaligned");
    memset(destination, 0xff, sizeof(Vector));
    defer(&running_thread->copies, (Deferred){destination, present ? source : NULL});
}

void copy_async_wait(int32_t pending) {
    static const Vector zeros;
    Queue *queue = &running_thread->copies;
    const int32_t due = count_due(queue, pending);
    for (const Deferred *copy = queue->entries; copy < queue->entries + due; copy++)
        memcpy(copy->destination, copy->source ? copy->source : &zeros, sizeof zeros);
    drop_first(queue, due);
}

void start_bulk_add(FloatQuad *sums, const FloatQuad *terms, int32_t bytes) {
    shared_offset(terms, bytes, sizeof *terms);
    REQUIRE(!running_thread->bulk_add.n, "only one bulk addition at a time is emulated");
    running_thread->bulk_add = (Deferred){sums, terms, .n = bytes / (int32_t)sizeof(float)};
}

void await_bulk_reads(void) {
    Deferred *add = &running_thread->bulk_add;
    for (; add->n; add->n--)
        ((float *)add->destination)[add->n - 1] += ((const float *)add->source)[add->n - 1];
    while (running_thread->store_count)
        finish_transfer(&running_thread->stores[--running_thread->store_count]);
}

typedef struct __attribute__((may_alias)) BarrierFields {
    uint32_t phase_and_arrivals; /* the parity, and above it each phase's arrivals */
    int32_t missing : 12, bytes : 20;
} BarrierFields;

static BarrierFields *fields_of(Barrier *barrier) {
    shared_offset(barrier, sizeof *barrier, sizeof *barrier);
    BarrierFields *fields = (BarrierFields *)barrier;
    REQUIRE(fields->phase_and_arrivals != UINT32_MAX, "an mbarrier was not initialised");
    return fields;
}

void barrier_init(Barrier *barrier, int32_t arrivals) {
    *(BarrierFields *)barrier = (BarrierFields){2 * arrivals, arrivals, 0};
}

static void update_barrier(Barrier *barrier, int32_t arrivals, int32_t bytes) {
    BarrierFields *fields = fields_of(barrier);
    fields->missing -= arrivals;
    fields->bytes += bytes;
    REQUIRE(fields->missing >= 0, "too many arrivals at an mbarrier");
    if (fields->missing || fields->bytes) return;
    fields->phase_and_arrivals ^= 1;
    fields->missing = (int32_t)(fields->phase_and_arrivals / 2);
}

void barrier_arrive_expecting(Barrier *barrier, int32_t bytes) {
    update_barrier(barrier, 1, bytes);
}

bool barrier_test(Barrier *barrier, uint32_t parity) {
    return fields_of(barrier)->phase_and_arrivals % 2 != parity;
}

void barrier_wait(Barrier *barrier, uint32_t parity) {
    while (!barrier_test(barrier, parity))
        await_change(&fields_of(barrier)->phase_and_arrivals, "an mbarrier");
}

enum { BOX_COLUMNS = 64, BOX_ROW_BYTES = 128 };

static MapFields read_map(const TensorMap *map) {
    MapFields fields;
    memcpy(&fields, map, sizeof fields);
    return fields;
}

void tma_load(void *destination, const TensorMap *map, Barrier *barrier, int32_t column,
              int32_t row, int32_t head, int32_t batch, bool streams) {
    const int32_t bytes = read_map(map).box_rows * BOX_ROW_BYTES;
    shared_offset(destination, bytes, BOX_ROW_BYTES);
    REQUIRE(column % 8 == 0, "a TMA box does not start on 16 bytes");
    REQUIRE(running_block->transfer_count < MAX_TRANSFERS, "too many TMA loads are in flight");
    running_block->transfers[running_block->transfer_count++] =
        (Transfer){memset(destination, 0xff, bytes), *map, barrier, {column, row, head, batch}};
}

void tma_store(const TensorMap *map, void *source, int32_t column, int32_t row, int32_t head,
               int32_t batch, bool streams) {
    shared_offset(source, read_map(map).box_rows * BOX_ROW_BYTES, BOX_ROW_BYTES);
    REQUIRE(running_thread->store_count < MAX_STORES, "too many TMA stores are in flight");
    running_thread->stores[running_thread->store_count++] =
        (Transfer){source, *map, NULL, {column, row, head, batch}};
}

void finish_transfer(const Transfer *transfer) {
    const MapFields map = read_map(&transfer->map);
    for (int32_t row = 0; row < map.box_rows; row++) {
        char *line = transfer->box + row * BOX_ROW_BYTES;
        const uint32_t swizzle = shared_address(line) / BOX_ROW_BYTES % 8 * 8;
        uint64_t offset = 0;
        bool inside = true;
        for (int32_t i = 1; i < 4; i++) {
            const uint64_t at = (int64_t)transfer->coordinates[i] + (i == 1 ? row : 0);
            inside &= at < map.extents[i];
            offset += at * map.strides[i - 1];
        }
        for (int32_t i = 0; i < BOX_COLUMNS; i++) {
            const uint64_t column = (int64_t)transfer->coordinates[0] + i;
            uint16_t *global =
                inside && column < map.extents[0] ? (uint16_t *)(map.data + offset) + column : NULL;
            uint16_t *shared = (uint16_t *)line + (i ^ swizzle);
            if (transfer->barrier)
                *shared = global ? *global : 0;
            else if (global)
                *global = *shared;
        }
    }
    if (transfer->barrier) update_barrier(transfer->barrier, 0, -map.box_rows * BOX_ROW_BYTES);
}
