#include "cuda/support/repack.h"

#include "cuda/common/params.h"
#include "cuda/runtime/launch.h"

enum { INPUTS = 3 };

bool rapt_is_addressable(const View *view, int32_t rows, int32_t width) {
    if ((uintptr_t)view->data % sizeof(Vector)) return false;
    if (width > 1 && view->stride[COLUMN] != 1) return false;
    if (rows > 1 && view->stride[ROW] == 0) return false;
    for (int32_t i = BATCH; i <= ROW; i++)
        if (view->stride[i] % (16 / dtype_bytes(view->dtype)) || (uint64_t)view->stride[i] >> 39)
            return false;
    return true;
}

bool rapt_is_in_vectors(const View *view, int32_t rows, int32_t width) {
    return dtype_bytes(view->dtype) == 2 && width % 8 == 0 &&
           rapt_is_addressable(view, rows, width);
}

int32_t rapt_part_width(const Problem *p) {
    return (int32_t)round_up(max_i32(p->qk_width, p->v_width), 64);
}

static const View *input(const Problem *p, int32_t index) {
    return index == 0 ? &p->q : index == 1 ? &p->k : &p->v;
}

static CopyFormat format_for(const Problem *p, uint32_t needs) {
    return needs == BF16X3_ROWS ? AS_PARTS : p->q.dtype == RAPT_FLOAT32 ? AS_FLOATS : AS_HALVES;
}

static int32_t vector_elements(CopyFormat format) { return format == AS_FLOATS ? 4 : 8; }

static RepackParams copy_of(const Problem *p, int32_t index, uint32_t needs) {
    const View *view = input(p, index);
    const CopyFormat format = format_for(p, needs);
    const int32_t batch = index ? p->k_batch : p->batch, heads = index ? p->kv_heads : p->heads;
    const int32_t width = index == 2 ? p->v_width : p->qk_width;
    return (RepackParams){*view,
                          NULL,
                          {view->stride[BATCH] ? batch : min_i32(batch, 1),
                           view->stride[HEAD] ? heads : 1, index ? p->k_rows : p->q_len, width},
                          format == AS_PARTS
                              ? rapt_part_width(p) / 8
                              : (width + vector_elements(format) - 1) / vector_elements(format),
                          format};
}

/* Of each part. */
static int64_t vectors_in(const RepackParams *copy) {
    const int32_t *extent = copy->extent;
    return (int64_t)extent[BATCH] * extent[HEAD] * extent[ROW] * copy->row_vectors;
}

static bool is_needed(const Problem *p, const RepackParams *copy, uint32_t needs) {
    if (!vectors_in(copy)) return false;
    return needs == BF16X3_ROWS || copy->source.dtype != p->q.dtype ||
           !rapt_is_addressable(&copy->source, copy->extent[ROW], copy->extent[COLUMN]) ||
           (needs == WHOLE_VECTORS && copy->extent[COLUMN] % vector_elements(copy->format));
}

rapt_status rapt_check_cache_layout(const Problem *p) {
    for (int32_t i = 1; i < INPUTS && (p->k_lengths.dtype || p->pages.dtype); i++) {
        const RepackParams copy = copy_of(p, i, ALIGNED_ROWS);
        const int64_t *stride = copy.source.stride;
        if (p->q.dtype == RAPT_FLOAT64 || !vectors_in(&copy) ||
            rapt_is_addressable(&copy.source, copy.extent[ROW], copy.extent[COLUMN]))
            continue;
        return INVALID("%c is a cache at %p with strides (%ld, %ld, %ld, %ld); expected dense rows "
                       "that each start on a multiple of 16 bytes",
                       "qkv"[i], copy.source.data, stride[0], stride[1], stride[2], stride[3]);
    }
    return RAPT_OK;
}

void rapt_place_copies(Problem *problem, uint32_t needs, Arena *arena) {
    View *views[INPUTS] = {&problem->q, &problem->k, &problem->v};
    const int32_t dtype = needs == BF16X3_ROWS ? RAPT_BFLOAT16 : problem->q.dtype;
    const int64_t parts = needs == BF16X3_ROWS ? FLOAT_PARTS : 1;
    for (int32_t i = 0; i < INPUTS; i++) {
        const RepackParams copy = copy_of(problem, i, needs);
        if (!is_needed(problem, &copy, needs)) continue;
        views[i]->dtype = dtype;
        views[i]->data = arena_take(arena, parts * vectors_in(&copy) * (int64_t)sizeof(Vector));
        views[i]->stride[COLUMN] = 1;
        int64_t stride = parts * copy.row_vectors * vector_elements(copy.format);
        for (int32_t dimension = ROW; dimension >= BATCH; dimension--) {
            views[i]->stride[dimension] = copy.extent[dimension] > 1 ? stride : 0;
            stride *= copy.extent[dimension];
        }
    }
}

rapt_status rapt_fill_copies(const Problem *given, const Problem *placed, const Device *device,
                             void *stream) {
    const uint32_t needs = placed->q.dtype == given->q.dtype ? ALIGNED_ROWS : BF16X3_ROWS;
    for (int32_t i = 0; i < INPUTS; i++) {
        if (input(placed, i)->data == input(given, i)->data) continue;
        RepackParams copy = copy_of(given, i, needs);
        copy.destination = input(placed, i)->data;
        const int64_t blocks = ceil_div(vectors_in(&copy), REPACK_THREADS);
        const Launch launch = {KERNEL_repack, (int32_t)min_i64(blocks, 8L * device->processors),
                               REPACK_THREADS, 0, &copy};
        TRY(rapt_launch(device, stream, &launch));
    }
    return RAPT_OK;
}

void rapt_describe_copies(const Problem *problem, uint32_t needs, Text *text) {
    const char *into = needs == BF16X3_ROWS
                           ? "three bfloat16 parts"
                           : "dense rows of q's dtype that are aligned to 16 bytes";
    for (int32_t i = 0; i < INPUTS; i++) {
        const RepackParams copy = copy_of(problem, i, needs);
        if (is_needed(problem, &copy, needs))
            rapt_append(text, "copied: %c, into %s\n", "qkv"[i], into);
    }
}
