/* The tangent pass on the CPU, compiled once for each instruction set; core/tangents.h has the
 * formulas. A worker takes whole tiles, so no sum's order depends on the threads. */
#include "cpu/kernels/float_mode.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/staged_scores.h"
#include "cpu/kernels/tile.h"

typedef struct TangentPanel {
    Line lse, rest, t_lse;
    Line *t_queries;
} TangentPanel;

/* A Panel's `values` hold P t_v + H V. */
typedef struct TangentWork {
    Work work;
    const Problem *tangents;
    TangentPanel panels[MAX_TILE_ROWS / PANEL];
    Line *t_scores;
    Line *narrow_lines; /* the transposed queries of a narrow sequence */
    float *t_k_tile, *t_v_tile;
    Line ones;
} TangentWork;

static void lay_out(TangentWork *t, const Problem *p, int32_t tile_rows, Arena *arena) {
    lay_out_work(&t->work, p, tile_rows, arena);
    for (int32_t i = 0; i * PANEL < tile_rows; i++)
        t->panels[i].t_queries = take_lines(arena, p->qk_width);
    t->t_scores = take_lines(arena, TILE_KEYS);
    t->narrow_lines = take_lines(arena, p->qk_width);
    t->t_k_tile = take_rows(arena, TILE_KEYS, t->work.k_pitch);
    t->t_v_tile = take_rows(arena, TILE_KEYS, t->work.v_pitch + 16);
}

static void open_panel(TangentWork *t, const Panel *panel, TangentPanel *own) {
    Work *w = &t->work;
    const Problem *p = w->problem;
    pack_queries(w, panel);
    if (is_narrow(w)) transpose_panel(w, panel, &p->q, p->qk_width, t->narrow_lines);
    if (t->tangents->q.dtype)
        transpose_panel(w, panel, &t->tangents->q, p->qk_width, own->t_queries);
    memset(panel->values, 0, round_up(p->v_width + MAX_GROUP, LANES) * sizeof(Line));
    memset(own->t_lse, 0, sizeof own->t_lse);
    for (int32_t i = 0; i < panel->vectors * LANES; i++) {
        const int32_t row = panel->first_row + min_i32(i, panel->rows - 1), head = head_of(w, row);
        const int32_t batch = w->sequence.q_batch,
                      position = w->sequence.q_start + position_of(w, row);
        const float lse = row_value(&p->lse, batch, head, position);
        own->lse[i / LANES][i % LANES] = lse == -INFINITY ? 0 : lse;
        own->rest[i / LANES][i % LANES] = row_value(&p->lse_rest, batch, head, position);
    }
}

/* A hidden row of K or t_k needs no clearing: `weigh` drops its products. */
static void stage_keys(TangentWork *t) {
    Work *w = &t->work;
    const Problem *p = w->problem, *tangents = t->tangents;
    stage_rows(w, w->k_tile, w->k_pitch, &p->k, p->qk_width, false);
    stage_rows(w, w->v_tile, w->v_pitch, &p->v, p->v_width, true);
    if (tangents->k.dtype) stage_rows(w, t->t_k_tile, w->k_pitch, &tangents->k, p->qk_width, false);
    if (tangents->v.dtype) stage_rows(w, t->t_v_tile, w->v_pitch, &tangents->v, p->v_width, true);
}

/* Takes the overlay's place. */
static void add_t_bias(TangentWork *t, const Panel *panel, Range keys) {
    Work *w = &t->work;
    const View *t_bias = &t->tangents->bias;
    const bool shared = is_same_for_all_rows(w, t_bias);
    for (int32_t i = 0; i < (shared ? 1 : panel->rows); i++)
        read_row(w->dense_rows + i * w->dense_pitch, t_bias,
                 row_index(w, t_bias, panel->first_row + i, w->sequence.k_start + w->first_key),
                 w->key_count);
    transpose((float *)w->overlay, PANEL, w->dense_rows, shared ? 0 : w->dense_pitch, panel->rows,
              w->key_count);
    EACH_SCORE (panel, keys) {
        t->t_scores[key][v] += w->overlay[key][v];
    }
}

/* The logits and their tangents. */
static void find_logits(TangentWork *t, const Panel *panel, const TangentPanel *own, Range keys,
                        Overlay overlay) {
    Work *w = &t->work;
    const Problem *p = w->problem, *tangents = t->tangents;
    Line *t_scores = t->t_scores;
    score_again(w, panel, keys);
    if (tangents->q.dtype)
        score_tile(w, panel, keys, t_scores, own->t_queries, w->k_tile, NULL);
    else
        memset(t_scores + keys.begin, 0, (keys.end - keys.begin) * sizeof(Line));
    if (tangents->k.dtype)
        score_tile(w, panel, keys, t_scores, is_narrow(w) ? t->narrow_lines : panel->queries,
                   t->t_k_tile, t->ones);
    const float scale = (float)p->scale;
    EACH_SCORE (panel, keys) {
        t_scores[key][v] *= scale;
    }
    if (p->softcap != 0)
        EACH_SCORE (panel, keys) {
            const Floats squashed =
                hyperbolic_tangent(w->scores[key][v] * (float)(p->scale / p->softcap));
            t_scores[key][v] *= 1 - squashed * squashed;
        }
    shape_scores(w, panel, keys, overlay);
    if (tangents->bias.dtype) add_t_bias(t, panel, keys);
}

/* From the logits and their tangents to what dropout keeps of P and H. */
SIMD void weigh(TangentWork *t, const Panel *panel, TangentPanel *own, Range keys, bool drops) {
    Work *w = &t->work;
    const float unit = w->general ? 1 : (float)w->problem->scale;
    Line *scores = w->scores, *t_scores = t->t_scores;
    for (int32_t v = 0; v < panel->vectors; v++) {
        const Floats lse = own->lse[v], rest = own->rest[v];
        Floats sum = splat(0);
        for (int32_t key = keys.begin; key < keys.end; key++) {
            const Floats below = larger(splat(-1), (lse - scores[key][v] * unit) + rest);
            const Floats weight = power_of_two(below * (float)-M_LOG2E);
            const Floats weighted = choose(weight == 0, weight, weight * t_scores[key][v]);
            const Floats kept =
                drops ? drop_weights(w, panel, key, v, splat(w->problem->kept_scale)) : splat(1);
            sum += weighted;
            scores[key][v] = weight * kept;
            t_scores[key][v] = weighted * kept;
        }
        own->t_lse[v] += sum;
    }
}

static void add_values(const TangentWork *t, const Panel *panel, Range keys, const Line *weights,
                       const float *v_tile) {
    const Work *w = &t->work;
    multiply(&(Product){panel->values, weights + keys.begin, v_tile + keys.begin * w->v_pitch, 1,
                        w->v_pitch, w->problem->v_width, keys.end - keys.begin, panel->vectors,
                        t->ones});
}

static void take_key_tile(TangentWork *t) {
    Work *w = &t->work;
    bool staged = false;
    for (int32_t i = 0; i < panel_count(w); i++) {
        const Panel *panel = &w->panels[i];
        const Range keys = keys_of_panel(w, panel);
        const Overlay overlay = keys.end ? read_overlay(w, panel) : OVERLAY_HIDES_ALL;
        if (overlay == OVERLAY_HIDES_ALL) continue;
        if (!staged) stage_keys(t);
        staged = true;
        find_logits(t, panel, &t->panels[i], keys, overlay);
        if (w->problem->dropout_threshold)
            weigh(t, panel, &t->panels[i], keys, true);
        else
            weigh(t, panel, &t->panels[i], keys, false);
        add_values(t, panel, keys, t->t_scores, w->v_tile);
        if (t->tangents->v.dtype) add_values(t, panel, keys, w->scores, t->t_v_tile);
    }
}

static float sink_share(const TangentWork *t, int32_t head, float lse, float rest) {
    const View *sinks = &t->work.problem->sinks, *t_sinks = &t->tangents->sinks;
    const float sink = t_sinks->dtype ? load_float(sinks, head * sinks->stride[HEAD]) : -INFINITY;
    if (sink == -INFINITY) return 0;
    return expf((sink - lse) - rest) * load_float(t_sinks, head * t_sinks->stride[HEAD]);
}

static void finish_panel(TangentWork *t, const Panel *panel, const TangentPanel *own) {
    Work *w = &t->work;
    const Problem *p = w->problem, *tangents = t->tangents;
    transpose(w->dense_rows, w->dense_pitch, (const float *)panel->values, PANEL, p->v_width,
              panel->rows);
    for (int32_t i = 0; i < panel->rows; i++) {
        const int32_t row = panel->first_row + i, v = i / LANES, lane = i % LANES;
        const float t_lse = own->t_lse[v][lane] +
                            sink_share(t, head_of(w, row), own->lse[v][lane], own->rest[v][lane]);
        float *sums = w->dense_rows + i * w->dense_pitch, *out = w->v_tile;
        read_row(out, &p->out, row_index(w, &p->out, row, 0), p->v_width);
        for (int32_t column = 0; column < p->v_width; column += LANES)
            store(sums + column,
                  multiply_add(splat(-t_lse), load(out + column), load(sums + column)));
        write_row(&tangents->out, row_index(w, &tangents->out, row, 0), sums, p->v_width);
        if (tangents->lse.dtype)
            store_float(&tangents->lse, row_index(w, &tangents->lse, row, 0), t_lse);
    }
}

static void take_tile(TangentWork *t) {
    Work *w = &t->work;
    for (int32_t i = 0; i < panel_count(w); i++)
        open_panel(t, &w->panels[i], &t->panels[i]);
    const Range keys = keys_of_tile(w);
    for (int64_t key = keys.begin / TILE_KEYS * TILE_KEYS; key < keys.end; key += TILE_KEYS) {
        open_key_tile(w, keys, (int32_t)key);
        take_key_tile(t);
    }
    for (int32_t i = 0; i < panel_count(w); i++)
        finish_panel(t, &w->panels[i], &t->panels[i]);
}

static void push_forward(void *argument, int32_t worker) {
    TangentJob *job = argument;
    TangentWork t = {.tangents = &job->tangents};
    lay_out(&t, &job->problem, rows_held(&job->tiling, PANEL),
            &(Arena){job->scratch + worker * job->scratch_bytes, 0});
    for (int32_t v = 0; v < PANEL_VECTORS; v++)
        t.ones[v] = splat(1);
    const uint32_t mode = flush_subnormals();
    for (int64_t tile; (tile = job->next_tile++) < job->tiling.tiles;)
        if (open_tile(&t.work, &job->tiling, tile)) take_tile(&t);
    restore_float_mode(mode);
}

static int64_t scratch_bytes(const Problem *p, int32_t tile_rows) {
    TangentWork t;
    Arena arena = {0};
    lay_out(&t, p, tile_rows, &arena);
    return (int64_t)arena.used;
}

const TangentKernels KERNELS(tangents) = {scratch_bytes, push_forward};
