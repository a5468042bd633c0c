/* Attention on the CPU, compiled once for each instruction set. A row's result depends on where
 * key tiles and splits begin, but not on the other rows of its tile, and so not on the threads. */
#include "cpu/kernels/float_mode.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/tile.h"
#ifdef WITH_AMX
#include "cpu/kernels/amx_products.h"
#else
#include "cpu/kernels/float_products.h"
#endif

/* A row keeps its maximum until a score beats it by 2^MAXIMUM_LAG. */
SIMD void weigh_scores(Work *w, Panel *panel, Range keys, bool drops, Floats *decay) {
    Line *scores = w->scores, *packed = w->packed_weights;
    const float unit = w->log2_unit;
    for (int32_t v = 0; v < panel->vectors; v++) {
        const Floats old = panel->maximum[v];
        Floats even_peak = old, odd_peak = old;
        for (int32_t key = keys.begin; key < keys.end; key += 2) {
            even_peak = larger(scores[key][v], even_peak);
            odd_peak = larger(scores[key + 1][v], odd_peak);
        }
        const Floats peak = larger(even_peak, odd_peak);
        const Ints grows = (peak - old) * unit > (float)MAXIMUM_LAG;
        const Floats maximum = panel->maximum[v] = choose(grows, peak, old);
        const Floats base = choose(maximum == -INFINITY, splat(0), maximum);
        decay[v] = choose(grows, power_of_two((old - peak) * unit), splat(1));
        Floats sum = splat(0);
        UNROLL_TWICE
        for (int32_t key = keys.begin; key < keys.end; key += 2) {
            const Floats even = power_of_two((scores[key][v] - base) * unit);
            const Floats odd = power_of_two((scores[key + 1][v] - base) * unit);
            sum += even + odd;
            keep_weights(scores, packed, key, v,
                         drops ? drop_weights(w, panel, key, v, even) : even,
                         drops ? drop_weights(w, panel, key + 1, v, odd) : odd);
        }
        panel->sum[v] = multiply_add(panel->sum[v], decay[v], sum);
    }
}

static Range find_next_keys(const Work *w, Range keys) {
    for (int64_t first = (int64_t)w->first_key + TILE_KEYS; first < keys.end; first += TILE_KEYS) {
        const Range kept = kept_keys(w, keys, (int32_t)first);
        if (kept.end) return (Range){(int32_t)first + kept.begin, (int32_t)first + kept.end};
    }
    return (Range){0, 0};
}

/* Lists the cache lines of the next keys' rows, and returns the list's end. */
static const char **list_lines(const Work *w, const View *view, int32_t width, const char **lines) {
    if (view->stride[COLUMN] != 1) return lines;
    const int32_t bytes = dtype_bytes(view->dtype) * width;
    const void *rows[TILE_KEYS], **end = list_rows(w, view, w->next_keys, rows);
    for (const void **row = rows; row < end; row++)
        for (int32_t byte = 0; byte < bytes; byte += CACHE_LINE)
            *lines++ = (const char *)*row + byte;
    return lines;
}

/* Each product fetches half of the next key tile. */
static void plan_lookahead(Work *w) {
    const Problem *p = w->problem;
    const char **end = list_lines(w, &p->k, p->qk_width, w->next_lines);
    if (!p->shares_kv) end = list_lines(w, &p->v, p->v_width, end);
    w->next_k = (Lookahead){w->next_lines, w->next_lines + (end - w->next_lines) / 2};
    w->next_v = (Lookahead){w->next_k.end, end};
}

/* What the numbers that are read from an FP8 cache stand for. */
static float unit_of(const Work *w, const CacheScale *scale) {
    return E4M3_UNIT * cache_scale(w->problem, scale, w->sequence_index, w->kv_head);
}

static void apply_k_scale(Work *w, const Panel *panel, Range keys) {
    const float unit = unit_of(w, &w->problem->k_scale);
    Line *scores = w->scores;
    for (int32_t v = 0; v < panel->vectors; v++)
        for (int32_t key = keys.begin; key < keys.end; key++)
            scores[key][v] *= unit;
}

static void attend_key_tile(Work *w) {
    const Problem *p = w->problem;
    bool staged = false;
    for (Panel *panel = w->panels; panel < w->panels + panel_count(w); panel++) {
        const Range keys = keys_of_panel(w, panel);
        if (!keys.end) continue;
        const Overlay overlay = read_overlay(w, panel);
        if (overlay == OVERLAY_HIDES_ALL) continue;
        if (!staged) {
            if (!is_narrow(w)) plan_lookahead(w);
            stage_keys(w, overlay);
            staged = true;
        }
        Line decay;
        score_panel(w, panel, keys);
        if (p->features & FEATURE_FP8_KV) apply_k_scale(w, panel, keys);
        shape_scores(w, panel, keys, overlay);
        if (p->dropout_threshold)
            weigh_scores(w, panel, keys, true, decay);
        else
            weigh_scores(w, panel, keys, false, decay);
        add_values(w, panel, keys, decay);
    }
}

static void open_panels(Work *w) {
    for (Panel *panel = w->panels; panel < w->panels + panel_count(w); panel++) {
        pack_queries(w, panel);
        memset(panel->values, 0,
               round_up(w->problem->v_width + 1, 32) *
                   (is_narrow(w) ? panel->vectors * sizeof(Floats) : sizeof(Line)));
        for (int32_t v = 0; v < PANEL_VECTORS; v++) {
            panel->maximum[v] = splat(-INFINITY);
            panel->sum[v] = splat(0);
        }
    }
}

/* `values` has room for whole vectors. `maximum` is in the units of the scores. */
static void store_row(const Work *w, int32_t row, float *values, float maximum, float sum) {
    const Problem *p = w->problem;
    double top = w->general ? maximum : maximum * (float)p->scale, total = sum, share = 1;
    const double sink =
        p->sinks.dtype ? load_float(&p->sinks, head_of(w, row) * p->sinks.stride[HEAD]) : -INFINITY;
    if (sink != -INFINITY) {
        share = exp(top - fmax(top, sink));
        top = fmax(top, sink);
        total = total * share + exp(sink - top);
    }
    if (p->features & FEATURE_FP8_KV) share *= unit_of(w, &p->v_scale);
    const double factor = sum == 0 ? 0 : share * p->kept_scale / total;
    if (sum == 0) memset(values, 0, p->v_width * sizeof *values);
    for (int32_t i = 0; i < p->v_width; i += LANES)
        store(values + i, load(values + i) * (float)factor);
    write_row(&p->out, row_index(w, &p->out, row, 0), values, p->v_width);
    if (p->lse.dtype || p->lse_rest.dtype)
        store_row_lse(p, w->sequence.q_batch, head_of(w, row),
                      w->sequence.q_start + position_of(w, row), top, log(total));
}

static float *partial_row(const Job *job, int64_t item, int32_t row) {
    const int64_t tile_rows = (int64_t)job->tiling.positions * job->tiling.pack;
    return job->partials + (item * tile_rows + row) * partial_floats(job->problem);
}

static void finish_panel(Work *w, const Panel *panel, const Job *job, int64_t item) {
    const int32_t width = w->problem->v_width;
    if (!is_narrow(w))
        transpose(w->dense_rows, w->dense_pitch, (const float *)panel->values, PANEL, width,
                  panel->rows);
    for (int32_t i = 0; i < panel->rows; i++) {
        float *values = is_narrow(w) ? (float *)panel->values + i * narrow_pitch(width)
                                     : w->dense_rows + i * w->dense_pitch;
        const float totals[] = {panel->maximum[i / LANES][i % LANES],
                                panel->sum[i / LANES][i % LANES]};
        if (job->partials) {
            float *partial = partial_row(job, item, panel->first_row + i);
            memcpy(partial, totals, sizeof totals);
            memcpy(partial + 2, values, narrow_pitch(width) * sizeof *values);
        } else {
            store_row(w, panel->first_row + i, values, totals[0], totals[1]);
        }
    }
}

static void merge_row(Work *w, const Job *job, int64_t first_item, int32_t row) {
    const int32_t width = w->problem->v_width;
    float maximum = -INFINITY, sum = 0;
    float *values = memset(w->dense_rows, 0, w->dense_pitch * sizeof *values);
    for (int32_t i = 0; i < job->tiling.splits; i++)
        maximum = fmaxf(maximum, partial_row(job, first_item + i, row)[0]);
    for (int32_t i = 0; i < job->tiling.splits; i++) {
        const float *partial = partial_row(job, first_item + i, row);
        if (partial[1] == 0) continue;
        const float share = exp2f((partial[0] - maximum) * w->log2_unit);
        sum += share * partial[1];
        for (int32_t column = 0; column < width; column += LANES)
            store(values + column,
                  multiply_add(splat(share), load(partial + 2 + column), load(values + column)));
    }
    store_row(w, row, values, maximum, sum);
}

static void attend_item(Work *works, Job *job, int64_t item) {
    const Tiling *tiling = &job->tiling;
    const int64_t first_tile = item / tiling->splits * tiling->together,
                  split = item % tiling->splits;
    for (int32_t i = 0; i < tiling->together; i++) {
        if (!open_tile(&works[i], tiling, first_tile + i)) return;
        open_panels(&works[i]);
    }
    const Range keys = keys_of_tile(works);
    const int64_t first = keys.begin / TILE_KEYS, count = ceil_div(keys.end, TILE_KEYS) - first;
    const int64_t end =
        min_i64(keys.end, (first + count * (split + 1) / tiling->splits) * TILE_KEYS);
    const Range own = {keys.begin, (int32_t)end};
    for (int64_t key = (first + count * split / tiling->splits) * TILE_KEYS; key < end;
         key += TILE_KEYS)
        for (Work *w = works; w < works + tiling->together; w++) {
            open_key_tile(w, own, (int32_t)key);
            if (!w->key_count) continue;
            w->next_keys = find_next_keys(w, own);
            attend_key_tile(w);
        }
    for (int32_t i = 0; i < tiling->together; i++)
        for (int32_t j = 0; j < panel_count(&works[i]); j++)
            finish_panel(&works[i], &works[i].panels[j], job,
                         (first_tile + i) * tiling->splits + split);
}

static void attend(void *argument, int32_t worker) {
    Job *job = argument;
    const Tiling *tiling = &job->tiling;
    Work works[MOST_TOGETHER];
    Arena arena = {job->scratch + worker * job->scratch_bytes, 0};
    lay_out_work(works, job->problem, rows_held(tiling, PANEL), &arena);
    for (int32_t i = 1; i < tiling->together; i++) {
        works[i] = works[0];
        works[i].panels += i;
    }
    const uint32_t mode = flush_subnormals();
    open_products();
    for (int64_t item;
         (item = job->next_item++) < tiling->tiles / tiling->together * tiling->splits;)
        attend_item(works, job, item);
    close_products();
    restore_float_mode(mode);
}

static void merge(void *argument, int32_t worker) {
    Job *job = argument;
    const Tiling *tiling = &job->tiling;
    const int32_t tile_rows = tiling->positions * tiling->pack;
    Work w;
    lay_out_work(&w, job->problem, rows_held(tiling, PANEL),
                 &(Arena){job->scratch + worker * job->scratch_bytes, 0});
    const uint32_t mode = flush_subnormals();
    for (int64_t item; (item = job->next_item++) < tiling->tiles * tile_rows;)
        if (find_tile(&w, tiling, item / tile_rows) && item % tile_rows < w.rows)
            merge_row(&w, job, item / tile_rows * tiling->splits, (int32_t)(item % tile_rows));
    restore_float_mode(mode);
}

static int64_t scratch_bytes(const Problem *p, int32_t tile_rows) {
    Work work;
    Arena arena = {0};
    lay_out_work(&work, p, tile_rows, &arena);
    return (int64_t)arena.used;
}

#ifdef WITH_AMX
const CpuKernels KERNELS(kernels) = {KERNELS_NAME,  true,   PANEL, TILE_KEYS,
                                     scratch_bytes, attend, merge};
#else
extern const GradientKernels KERNELS(gradients);
extern const TangentKernels KERNELS(tangents);
void KERNELS(project)(void *job, int32_t worker);
void KERNELS(append)(void *job, int32_t worker);
const CpuKernels KERNELS(kernels) = {KERNELS_NAME,
                                     false,
                                     PANEL,
                                     TILE_KEYS,
                                     scratch_bytes,
                                     attend,
                                     merge,
                                     &KERNELS(gradients),
                                     KERNELS(project),
                                     KERNELS(append),
                                     &KERNELS(tangents)};
#endif
