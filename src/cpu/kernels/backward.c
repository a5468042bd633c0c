/* The gradients on the CPU, compiled once for each instruction set. A worker takes all the query
 * tiles of a K/V head, or a fixed share of them, so no sum's order depends on the threads. */
#include "cpu/kernels/float_mode.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/staged_scores.h"
#include "cpu/kernels/tile.h"
#include <sched.h>

enum { TILE_ROWS = 192, PANELS = TILE_ROWS / PANEL, WIDE_PITCH = TILE_ROWS + 16 };

/* A Panel's `values` hold d_out. A strip is PANEL columns of some rows, as a Line for each row. */
typedef struct GradientWork {
    Work work;
    const Gradients *gradients;
    struct {
        Line lse, rest, delta;
        Line *d_queries;
    } panels[PANELS];
    Line *d_scores, *slopes;
    float *wide_weights, *wide_d_scores; /* (keys, the tile's rows) */
    Line *q_strips, *d_out_strips;
    Line *key_sums; /* the strips of d_k, then of d_v, each of `strip_lines` */
    int64_t strip_lines;
} GradientWork;

static int32_t strips_in(int32_t width) { return (width + PANEL - 1) / PANEL; }
static int64_t strip_lines(const Problem *p) { return round_up(p->k_len, TILE_KEYS) + MAX_GROUP; }

static int64_t key_sum_bytes(const Problem *p) {
    return round_up((strips_in(p->qk_width) + strips_in(p->v_width)) * strip_lines(p) *
                        (int64_t)sizeof(Line),
                    WORKSPACE_ALIGNMENT);
}

static void lay_out(GradientWork *g, const Problem *p, Arena *arena) {
    lay_out_work(&g->work, p, TILE_ROWS, arena);
    for (int32_t i = 0; i < PANELS; i++)
        g->panels[i].d_queries = take_lines(arena, p->qk_width);
    g->d_scores = take_lines(arena, TILE_KEYS);
    g->slopes = take_lines(arena, TILE_KEYS);
    g->wide_weights = take_rows(arena, TILE_KEYS, WIDE_PITCH);
    g->wide_d_scores = take_rows(arena, TILE_KEYS, WIDE_PITCH);
    g->q_strips = take_lines(arena, strips_in(p->qk_width) * TILE_ROWS);
    g->d_out_strips = take_lines(arena, strips_in(p->v_width) * TILE_ROWS);
    g->strip_lines = strip_lines(p);
    g->key_sums = arena_take(arena, key_sum_bytes(p));
}

/* Takes a panel's rows from dense_rows. */
static void pack_strips(const Work *w, const Panel *panel, int32_t width, Line *strips) {
    for (int32_t i = 0; i < panel->rows; i++)
        for (int32_t column = 0; column < width; column += LANES)
            strips[column / PANEL * TILE_ROWS + panel->first_row + i][column % PANEL / LANES] =
                load(w->dense_rows + i * w->dense_pitch + column);
}

static void open_panel(GradientWork *g, int32_t index) {
    Work *w = &g->work;
    const Problem *p = w->problem;
    const Panel *panel = &w->panels[index];
    pack_queries(w, panel);
    pack_strips(w, panel, p->qk_width, g->q_strips);
    transpose_panel(w, panel, &g->gradients->d_out, p->v_width, panel->values);
    pack_strips(w, panel, p->v_width, g->d_out_strips);
    memset(g->panels[index].d_queries, 0, round_up(p->qk_width + MAX_GROUP, LANES) * sizeof(Line));
    for (int32_t i = 0; i < panel->vectors * LANES; i++) {
        const int32_t row = panel->first_row + min_i32(i, panel->rows - 1), head = head_of(w, row);
        const int32_t batch = w->sequence.q_batch,
                      position = w->sequence.q_start + position_of(w, row);
        const float lse = row_value(&p->lse, batch, head, position);
        Floats sum = splat(0);
        read_row(w->v_tile, &p->out, row_index(w, &p->out, row, 0), p->v_width);
        for (int32_t column = 0; column < p->v_width; column += LANES)
            sum = multiply_add(load(w->v_tile + column),
                               load(w->dense_rows + i * w->dense_pitch + column), sum);
        g->panels[index].lse[i / LANES][i % LANES] = lse == -INFINITY ? 0 : lse;
        g->panels[index].rest[i / LANES][i % LANES] =
            row_value(&p->lse_rest, batch, head, position);
        g->panels[index].delta[i / LANES][i % LANES] =
            sum_of_lanes(sum) - row_value(&g->gradients->d_lse, batch, head, position);
    }
}

/* A hidden row of V needs no clearing: `weigh` drops its products. */
static void stage_keys(GradientWork *g) {
    Work *w = &g->work;
    const Problem *p = w->problem;
    stage_rows(w, w->k_tile, w->k_pitch, &p->k, p->qk_width, true);
    stage_rows(w, w->v_tile, w->v_pitch, &p->v, p->v_width, false);
}

static void zero_wide(GradientWork *g, Range keys, Range rows) {
    for (int32_t row = rows.begin; row < rows.end; row += LANES)
        for (int32_t key = keys.begin; key < keys.end; key++) {
            store(g->wide_weights + key * WIDE_PITCH + row, splat(0));
            store(g->wide_d_scores + key * WIDE_PITCH + row, splat(0));
        }
}

static void add_bias_gradient(GradientWork *g, const Panel *panel, Range keys) {
    Work *w = &g->work;
    const View *d_bias = &g->gradients->d_bias;
    const int32_t count = min_i32(keys.end, w->key_count) - keys.begin;
    transpose(w->dense_rows, w->dense_pitch, (const float *)(g->d_scores + keys.begin), PANEL,
              count, panel->rows);
    for (int32_t i = 0; i < panel->rows; i++) {
        float *to =
            (float *)d_bias->data + row_index(w, d_bias, panel->first_row + i,
                                              w->sequence.k_start + w->first_key + keys.begin);
        for (int32_t key = 0; key < count; key++)
            to[key * d_bias->stride[COLUMN]] += w->dense_rows[i * w->dense_pitch + key];
    }
}

/* From logits and d_out V^T to the kept weights and d_logits. */
SIMD void weigh(GradientWork *g, int32_t index, Range keys, bool drops) {
    Work *w = &g->work;
    const Panel *panel = &w->panels[index];
    const float unit = w->general ? 1 : (float)w->problem->scale;
    Line *scores = w->scores, *d_scores = g->d_scores;
    for (int32_t v = 0; v < panel->vectors; v++) {
        const Floats lse = g->panels[index].lse[v], rest = g->panels[index].rest[v],
                     delta = g->panels[index].delta[v];
        float *wide = g->wide_weights + panel->first_row + v * LANES;
        for (int32_t key = keys.begin; key < keys.end; key++) {
            const Floats below = larger(splat(-1), (lse - scores[key][v] * unit) + rest);
            const Floats weight = power_of_two(below * (float)-M_LOG2E);
            const Floats kept =
                drops ? drop_weights(w, panel, key, v, splat(w->problem->kept_scale)) : splat(1);
            store(wide + key * WIDE_PITCH, weight * kept);
            d_scores[key][v] =
                choose(weight == 0, weight, weight * (d_scores[key][v] * kept - delta));
        }
    }
}

static void differentiate_panel(GradientWork *g, int32_t index, Range keys, Overlay overlay,
                                const Floats *ones) {
    Work *w = &g->work;
    const Problem *p = w->problem;
    const Panel *panel = &w->panels[index];
    const int32_t first = keys.begin, count = keys.end - first;
    const float *k = w->k_tile + first * w->k_pitch;
    score_again(w, panel, keys);
    multiply(&(Product){g->d_scores + first, panel->values, w->v_tile + first * w->v_pitch,
                        w->v_pitch, 1, count, p->v_width, panel->vectors});
    if (p->softcap != 0)
        EACH_SCORE (panel, keys) {
            const Floats squashed =
                hyperbolic_tangent(w->scores[key][v] * (float)(p->scale / p->softcap));
            g->slopes[key][v] =
                choose(squashed == squashed, 1 - squashed * squashed,
                       splat(0)); // NOLINT(misc-redundant-expression): false for NaN
        }
    shape_scores(w, panel, keys, overlay);
    if (p->dropout_threshold)
        weigh(g, index, keys, true);
    else
        weigh(g, index, keys, false);
    if (g->gradients->d_bias.dtype) add_bias_gradient(g, panel, keys);
    if (p->softcap != 0)
        EACH_SCORE (panel, keys) {
            g->d_scores[key][v] *= g->slopes[key][v];
        }
    EACH_SCORE (panel, keys) {
        store(g->wide_d_scores + key * WIDE_PITCH + panel->first_row + v * LANES,
              g->d_scores[key][v]);
    }
    if (g->gradients->d_q.dtype)
        multiply(&(Product){g->panels[index].d_queries, g->d_scores + first, k, 1, w->k_pitch,
                            p->qk_width, count, panel->vectors, ones});
}

/* Consecutive panels that keep the same keys. */
typedef struct Rectangle {
    Range rows, keys;
} Rectangle;

static void add_to_strips(GradientWork *g, Line *sums, const float *wide, const Line *strips,
                          int32_t width, Rectangle r, const Floats *ones) {
    for (int32_t strip = 0; strip < strips_in(width); strip++)
        multiply(&(Product){sums + strip * g->strip_lines + g->work.first_key + r.keys.begin,
                            strips + strip * TILE_ROWS + r.rows.begin,
                            wide + r.keys.begin * WIDE_PITCH + r.rows.begin, WIDE_PITCH, 1,
                            r.keys.end - r.keys.begin, r.rows.end - r.rows.begin,
                            (min_i32(width - strip * PANEL, PANEL) + LANES - 1) / LANES, ones});
}

static void add_key_sums(GradientWork *g, Rectangle r, const Floats *ones) {
    const Problem *p = g->work.problem;
    if (g->gradients->d_k.dtype)
        add_to_strips(g, g->key_sums, g->wide_d_scores, g->q_strips, p->qk_width, r, ones);
    if (g->gradients->d_v.dtype)
        add_to_strips(g, g->key_sums + strips_in(p->qk_width) * g->strip_lines, g->wide_weights,
                      g->d_out_strips, p->v_width, r, ones);
}

static void differentiate_key_tile(GradientWork *g) {
    Work *w = &g->work;
    Line ones;
    for (int32_t v = 0; v < PANEL_VECTORS; v++)
        ones[v] = splat(1);
    Rectangle done = {0};
    for (int32_t i = 0; i < panel_count(w); i++) {
        const Panel *panel = &w->panels[i];
        const Range keys = keys_of_panel(w, panel);
        const Overlay overlay = keys.end ? read_overlay(w, panel) : OVERLAY_HIDES_ALL;
        if (overlay == OVERLAY_HIDES_ALL) continue;
        const Rectangle own = {{panel->first_row, panel->first_row + panel->rows},
                               kept_keys_of_panel(w, panel)};
        if (!done.rows.end) {
            stage_keys(g);
            done = own;
        } else if (own.rows.begin != done.rows.end || own.keys.begin != done.keys.begin ||
                   own.keys.end != done.keys.end) {
            add_key_sums(g, done, ones);
            done = own;
        }
        done.rows.end = own.rows.end;
        zero_wide(g, (Range){own.keys.begin, keys.begin}, own.rows);
        zero_wide(g, (Range){keys.end, own.keys.end + MAX_GROUP}, own.rows);
        differentiate_panel(g, i, keys, overlay, ones);
    }
    if (done.rows.end) add_key_sums(g, done, ones);
}

static void differentiate_tile(GradientWork *g) {
    Work *w = &g->work;
    const Problem *p = w->problem;
    const View *d_q = &g->gradients->d_q;
    for (int32_t i = 0; i < panel_count(w); i++)
        open_panel(g, i);
    const Range keys = keys_of_tile(w);
    for (int64_t key = keys.begin / TILE_KEYS * TILE_KEYS; key < keys.end; key += TILE_KEYS) {
        open_key_tile(w, keys, (int32_t)key);
        if (w->key_count) differentiate_key_tile(g);
    }
    for (int32_t i = 0; d_q->dtype && i < panel_count(w); i++) {
        const Panel *panel = &w->panels[i];
        EACH_SCORE (panel, ((Range){0, p->qk_width})) {
            g->panels[i].d_queries[key][v] *= (float)p->scale;
        }
        transpose(w->dense_rows, w->dense_pitch, (const float *)g->panels[i].d_queries, PANEL,
                  p->qk_width, panel->rows);
        for (int32_t row = 0; row < panel->rows; row++)
            write_row(d_q, row_index(w, d_q, panel->first_row + row, 0),
                      w->dense_rows + row * w->dense_pitch, p->qk_width);
    }
}

static void store_key_sums(GradientWork *g, const View *view, const Line *sums, int32_t width,
                           float factor) {
    Work *w = &g->work;
    for (int32_t first = 0; view->dtype && first < w->sequence.k_len; first += PANEL) {
        const int32_t count = min_i32(w->sequence.k_len - first, PANEL);
        for (int32_t column = 0; column < width; column += LANES) {
            const Line *strip = sums + column / PANEL * g->strip_lines + first;
            for (int32_t key = 0; key < count; key++)
                store(w->dense_rows + key * w->dense_pitch + column,
                      strip[key][column % PANEL / LANES] * factor);
        }
        for (int32_t key = 0; key < count; key++)
            write_row(view, key_index(w, view, first + key), w->dense_rows + key * w->dense_pitch,
                      width);
    }
}

/* Parts join their run's sums in order. An earlier one is always in the hands of a running worker.
 */
static void join_part(GradientWork *g, GradientJob *job, int64_t run, int32_t part) {
    const Problem *p = g->work.problem;
    Line *joined = (Line *)((char *)job->joined_sums + run * key_sum_bytes(p));
    Line *to = part == job->parts - 1 ? g->key_sums : joined;
    while (job->joined_parts[run] < part)
        sched_yield();
    for (int32_t strip = 0; strip < strips_in(p->qk_width) + strips_in(p->v_width); strip++)
        for (int64_t i = strip * g->strip_lines, end = i + g->work.sequence.k_len; i < end; i++)
            for (int32_t v = 0; v < PANEL_VECTORS; v++) {
                Floats sum = g->key_sums[i][v];
                if (part) sum += joined[i][v];
                to[i][v] = sum;
            }
    job->joined_parts[run]++;
}

static void differentiate_head(GradientWork *g, GradientJob *job, int32_t sequence, int32_t kv_head,
                               int64_t run, int32_t part) {
    Work *w = &g->work;
    const Problem *p = w->problem;
    const int32_t parts = job->parts, pack = heads_per_tile(p, TILE_ROWS);
    w->sequence = sequence_at(p, sequence);
    w->sequence_index = sequence;
    w->kv_head = kv_head;
    for (int32_t strip = 0; strip < strips_in(p->qk_width) + strips_in(p->v_width); strip++)
        memset(g->key_sums + strip * g->strip_lines, 0,
               (w->sequence.k_len + (size_t)MAX_GROUP) * sizeof(Line));
    const int32_t positions = TILE_ROWS / pack;
    for (int64_t tile = 0; tile * positions < w->sequence.q_len; tile++) {
        const int32_t turn =
            (int32_t)(tile % (2L * parts)); /* back and forth evens out a causal load */
        for (int32_t head = 0; max_i32(parts - 1 - turn, turn - parts) == part && head < p->group;
             head += pack) {
            open_rows(w, head, pack, (int32_t)tile * positions, positions);
            differentiate_tile(g);
        }
    }
    if (parts > 1) join_part(g, job, run, part);
    if (part < parts - 1) return;
    store_key_sums(g, &g->gradients->d_k, g->key_sums, p->qk_width, (float)p->scale);
    store_key_sums(g, &g->gradients->d_v, g->key_sums + strips_in(p->qk_width) * g->strip_lines,
                   p->v_width, 1);
}

static void differentiate(void *argument, int32_t worker) {
    GradientJob *job = argument;
    const Problem *p = job->problem;
    GradientWork g = {.gradients = job->gradients};
    lay_out(&g, p, &(Arena){job->scratch + worker * job->scratch_bytes, 0});
    const uint32_t mode = flush_subnormals();
    const int32_t head_runs = p->kv_heads / job->head_run,
                  first_sequence = p->q_offsets.dtype ? -1 : 0;
    for (int64_t item; (item = job->next_item++) < job->items;) {
        const int64_t runs = job->items / job->parts, run = item % runs;
        for (int32_t s = 0; s < job->sequence_run; s++)
            for (int32_t h = 0; h < job->head_run; h++)
                differentiate_head(
                    &g, job, first_sequence + (int32_t)(run / head_runs) * job->sequence_run + s,
                    (int32_t)(run % head_runs) * job->head_run + h, run, (int32_t)(item / runs));
    }
    restore_float_mode(mode);
}

static int64_t scratch_bytes(const Problem *p) {
    GradientWork g;
    Arena arena = {0};
    lay_out(&g, p, &arena);
    return (int64_t)arena.used;
}

const GradientKernels KERNELS(gradients) = {TILE_ROWS, scratch_bytes, key_sum_bytes, differentiate};
