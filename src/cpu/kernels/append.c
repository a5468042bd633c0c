/* rapt_cache_append in fp32, a whole row at a time, compiled once for each instruction set.
 * tasks/append.h is its definition. */
#include "cpu/job.h"
#include "cpu/kernels/rows.h"

/* Where the heads of one token lie in a tensor. */
typedef struct Heads {
    const View *view;
    int64_t index;
} Heads;

/* One token's rows of the rotary tables. */
typedef struct Rotation {
    int32_t pairs;
    bool interleaved;
    float cos[MAX_WIDTH / 2], sin[MAX_WIDTH / 2];
} Rotation;

static Heads heads_at(const View *view, int32_t batch, int32_t row) {
    return (Heads){view, view_index(view, batch, 0, row, 0)};
}

static __attribute__((noinline)) void read_floats(float *to, const View *view, int64_t index,
                                                  int32_t count) {
    read_row(to, view, index, count);
}

static void read_table(float *to, const View *table, int64_t position, int32_t pairs) {
    const View row = {table->data, {[COLUMN] = table->stride[1]}, table->dtype};
    read_floats(to, &row, position * table->stride[0], pairs);
}

/* Pair i is elements i * step and i * step + apart. */
SIMD void rotate_pairs(float *restrict x, const Rotation *r, int64_t step, int64_t apart) {
    for (int64_t i = 0; i < r->pairs; i++) {
        const float first = x[i * step], second = x[i * step + apart];
        x[i * step] = first * r->cos[i] - second * r->sin[i];
        x[i * step + apart] = second * r->cos[i] + first * r->sin[i];
    }
}

static void write_quotients(const View *view, int64_t index, const float *x, int32_t count,
                            float scale) {
    uint8_t *to = (uint8_t *)view->data + index;
    const int64_t stride = view->stride[COLUMN];
    for (int64_t i = 0; i < count; i++)
        to[i * stride] = e4m3_from_float(x[i] / scale);
}

/* `rotation` is NULL for none. */
static void move_head(Heads to, Heads from, int32_t head, int32_t width, const Rotation *rotation,
                      float scale) {
    const int64_t source = from.index + head * from.view->stride[HEAD],
                  destination = to.index + head * to.view->stride[HEAD];
    if (!rotation && to.view->dtype == from.view->dtype && to.view->stride[COLUMN] == 1 &&
        from.view->stride[COLUMN] == 1) {
        const int64_t bytes = dtype_bytes(to.view->dtype);
        memcpy((char *)to.view->data + destination * bytes,
               (const char *)from.view->data + source * bytes, width * bytes);
        return;
    }
    float x[MAX_WIDTH];
    read_floats(x, from.view, source, width);
    if (rotation && rotation->interleaved)
        rotate_pairs(x, rotation, 2, 1);
    else if (rotation)
        rotate_pairs(x, rotation, 1, rotation->pairs);
    if (to.view->dtype == RAPT_FLOAT8_E4M3)
        write_quotients(to.view, destination, x, width, scale);
    else
        write_row(to.view, destination, x, width);
}

static void append_token(const Append *a, const Token *t) {
    static const float zeros[MAX_WIDTH];
    const Problem *p = &a->cache;
    const int32_t batch = t->sequence.q_batch;
    const Heads q = heads_at(&p->q, batch, t->row), out = heads_at(&p->out, batch, t->row);
    if (!has_position(a, t)) {
        for (int32_t head = 0; head < p->heads; head++)
            write_row(&p->out, out.index + head * p->out.stride[HEAD], zeros, p->qk_width);
        return;
    }
    Rotation tables, *rotation = a->pairs ? &tables : NULL;
    if (rotation) {
        tables.pairs = a->pairs, tables.interleaved = a->interleaved;
        read_table(tables.cos, &a->cos, t->position, a->pairs);
        read_table(tables.sin, &a->sin, t->position, a->pairs);
    }
    for (int32_t head = 0; head < p->heads; head++)
        move_head(out, q, head, p->qk_width, rotation, 1);
    const KeyPlace place = place_token(a, t);
    if (place.batch < 0) return;
    const Heads k = heads_at(&a->k, batch, t->row),
                k_cache = heads_at(&p->k, place.batch, place.row);
    const Heads v = heads_at(&a->v, batch, t->row),
                v_cache = heads_at(&p->v, place.batch, place.row);
    for (int32_t head = 0; head < p->kv_heads; head++) {
        move_head(k_cache, k, head, p->qk_width, rotation,
                  cache_scale(p, &p->k_scale, t->sequence_index, head));
        move_head(v_cache, v, head, p->v_width, NULL,
                  cache_scale(p, &p->v_scale, t->sequence_index, head));
    }
}

void KERNELS(append)(void *argument, int32_t worker) {
    const AppendJob *job = argument;
    const int64_t numbers = token_numbers(&job->append->cache),
                  share = ceil_div(numbers, job->workers);
    for (int64_t i = worker * share; i < min_i64((worker + 1) * share, numbers); i++) {
        const Token token = find_token(job->append, i);
        if (token.row >= 0) append_token(job->append, &token);
    }
}
