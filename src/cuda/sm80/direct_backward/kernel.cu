/* The whole backward pass in five products, for calls with few keys, few queries or floats. A block
 * takes one key tile of its pair at a time, and goes over the rows in tiles:
 *
 *   the warps share out the pieces, and turn each into weights and d_logits; where they are many,
 *   a piece has a second warp for Y = d_out V^T
 *   they share out the panels of d_q, and add d_logits K to each
 *   each adds d_logits^T Q and weights^T d_out to the d_k and d_v that it holds
 *
 * A warp holds one column slice of 16 keys. Blocks that split a pair take its tiles in turns, and
 * each has its own SplitSums. So one thread makes all additions to an element, in order. */
#include "cuda/common/row_stats.h"
#include "cuda/sm80/direct.h"
#include "cuda/sm80/direct_backward/pieces.h"

enum { D_Q, D_K, D_V, PANEL_SUMS = PANEL_WIDTH / 2 };

typedef struct Work {
    const DirectBackwardParams *params;
    Pair pair;
    Places at;
    int32_t warp, key_block, slice; /* which it holds, unless the tile has fewer keys */
    int32_t row_split, key_split, first_row, first_key;
} Work;

/* Piece n has strip n % strips, which are a power of two, and key block n / strips. Its weights
 * follow its d_logits. */
DEVICE Vector *piece_at(const Work *w, int32_t n) {
    return shared_at(w->at.scores + 2 * n * PIECE_VECTORS);
}

DEVICE uint32_t *seen_keys(const Work *w) { return (uint32_t *)shared_at(w->at.seen); }

DEVICE Row tile_row(const Work *w, int32_t row) {
    return row_at(&w->params->direct, &w->pair, w->first_row + row);
}

/* The launch that works out the stats let this one start only once the inputs were written. */
DEVICE void copy_rows(const Work *w) {
    const DirectParams *params = &w->params->direct;
    const Problem *p = &params->problem;
    const Geometry *g = &params->geometry;
    NO_UNROLL
    for (int32_t n = w->warp; n < g->strips * g->slices; n += g->warps) {
        const int32_t strip = n & (g->strips - 1), slice = n >> highest_bit(g->strips);
        const Row named = tile_row(w, strip * WARP_ROWS + named_row());
        Vector *band = shared_at(2 * strip * g->band);
        copy_strip_slice(band, slice, &p->q, w->pair.batch, named, p->qk_width);
        copy_strip_slice(band + g->band, slice, &p->out, w->pair.batch, named, p->v_width);
        if (!slice) prefetch_overlay(params, &w->pair, named, w->first_key);
    }
    begin_launch(false);
    NO_UNROLL
    for (int32_t row = thread_index(); row < g->strips * WARP_ROWS; row += g->warps * WARP) {
        const Row query = tile_row(w, row);
        copy_async(shared_at(w->at.stats + row),
                   w->params->stats + ((int64_t)w->pair.batch * p->heads + query.head) * p->q_len +
                       query.position,
                   query.real);
    }
}

/* Adds a row of a thread's values to floats. */
DEVICE void add_values(Destination to, const float *values, int32_t count, int32_t row) {
    const int64_t stride = opaque(to.view->stride[COLUMN]);
    float *next = (float *)to.view->data + to.index + quad_column() * stride;
    UNROLL
    for (int32_t i = 2 * row; i < count; i += i % 2 * 2 + 1) {
        if (column_of(i) < to.width - quad_column()) atomic_add_float(next, values[i] * to.factor);
        next += (i % 2 ? 7 : 1) * stride;
    }
}

/* X becomes the weights that dropout keeps, and Y d_logits. */
DEVICE void weigh(float *x, float *y, const Problem *p, const RowStats *stats, int32_t first_key) {
    if (warp_any(stats[0].excess != 0 || stats[1].excess != 0)) {
        UNROLL
        for (int32_t i = 0; i < SCORE_COUNT; i++)
            x[i] = without_excess(x[i], stats[row_of(i)].excess, 1);
    }
    UNROLL
    for (int32_t row = 0; p->dropout_threshold && row < 2; row++)
        drop_row(y, row, p, stats[row].stream, first_key);
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) { /* a hidden key's Y may be NaN */
        x[i] = fast_exp2(fmaf(x[i], LOG2_E, -stats[row_of(i)].offset));
        y[i] = fmaf(y[i], p->kept_scale, stats[row_of(i)].minus_delta);
        y[i] = (x[i] == 0 ? 0 : y[i]) * x[i];
    }
    UNROLL
    for (int32_t row = 0; p->dropout_threshold && row < 2; row++)
        drop_row(x, row, p, stats[row].stream, first_key);
}

/* Hands Y from a piece's second warp to its first, through the piece's own room. */
DEVICE void pass_products(float *y, Vector *room, bool gives, bool takes) {
    UNROLL
    for (int32_t i = 0; gives && i < SCORE_COUNT; i++)
        ((float *)room)[i * WARP + lane_index()] = y[i];
    sync_block();
    UNROLL
    for (int32_t i = 0; takes && i < SCORE_COUNT; i++)
        y[i] = ((const float *)room)[i * WARP + lane_index()];
    sync_warp();
}

/* Returns a bit for each key that is seen. Without any, the piece is not stored. With two sharers,
 * every warp comes here once, and job `pieces + n` is piece n's Y. */
DEVICE uint32_t take_piece(const Work *w, int32_t job, int32_t pieces) {
    const DirectParams *params = &w->params->direct;
    const Problem *p = &params->problem;
    const Geometry *g = &params->geometry;
    const bool helps = job >= pieces;
    const int32_t n = helps ? job - pieces : job, strip = n & (g->strips - 1),
                  key_block = n >> highest_bit(g->strips),
                  first_key = w->first_key + 16 * key_block,
                  first_row = w->first_row + strip * WARP_ROWS;
    const Range keys = keys_of_tile(params, &w->pair, first_row, 1);
    const bool is_live = n < pieces && first_row < w->pair.rows && first_key < keys.end &&
                         keys.begin < first_key + 16;

    const int32_t own = strip * WARP_ROWS + lane_index() / 4;
    const Row rows[2] = {tile_row(w, own), tile_row(w, own + 8)};
    uint32_t overlay[SCORE_COUNT] = {0};
    float x[SCORE_COUNT] = {0}, y[SCORE_COUNT] = {0};
    const Vector *q = shared_at(2 * strip * g->band),
                 *k = shared_at(w->at.keys + 2 * key_block * g->band);
    if (is_live && !helps) {
        const char *starts[2];
        locate_overlay(starts, params, &w->pair, rows);
        read_overlay(overlay, params, starts, first_key);
        add_scores(x, q, k, 0, p->qk_width);
    }
    if (is_live && helps == (g->sharers > 1))
        add_scores(y, q + g->band, k + g->band, 0, p->v_width);
    if (g->sharers > 1) pass_products(y, piece_at(w, n), is_live && helps, is_live && !helps);
    if (!is_live || helps) return 0;

    Range common = common_keys(params, &w->pair, first_row);
    if (first_row + WARP_ROWS > w->pair.rows) common.end = 0; /* spare rows must see nothing */
    const uint32_t seen = make_logits(x, overlay, params, rows, common, first_key);
    if (!seen) return 0;

    const RowStats *all = (const RowStats *)shared_at(w->at.stats);
    const RowStats stats[2] = {all[own], all[own + 8]};
    weigh(x, y, p, stats, first_key);
    store_piece(piece_at(w, n), y);
    store_piece(piece_at(w, n) + PIECE_VECTORS, x);
    const View *d_bias = &w->params->d_bias;
    UNROLL
    for (int32_t i = 0; d_bias->dtype && i < 2; i++) {
        const Destination to = {
            d_bias, view_index(d_bias, w->pair.batch, rows[i].head, rows[i].position, first_key),
            rows[i].real ? p->k_len - first_key : 0, 1, false};
        add_values(to, y, SCORE_COUNT, i);
    }
    return seen;
}

/* Panel n has strip n % strips. The block's first key tile stores it, and the others add to it. */
DEVICE void take_query_panel(const Work *w, int32_t n, bool adds) {
    const DirectParams *params = &w->params->direct;
    const Geometry *g = &params->geometry;
    const View *d_q = &w->params->sums[D_Q];
    const int32_t strip = n & (g->strips - 1), panel = n >> highest_bit(g->strips),
                  width = params->problem.qk_width, columns = width - panel * PANEL_WIDTH;
    float sums[PANEL_SUMS] = {0};
    const Vector *k = shared_at(w->at.keys + panel * PANEL_VECTORS);
    NO_UNROLL
    for (int32_t piece = strip; piece < g->strips * (g->keys >> 4);
         piece += g->strips, k += 2 * g->band) {
        const uint32_t seen = seen_keys(w)[piece];
        if (warp_any(seen))
            add_sums(sums, PANEL_SUMS, load_piece(piece_at(w, piece), false), k, columns,
                     seen >> quad_column());
    }
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const Row query = tile_row(w, strip * WARP_ROWS + lane_index() / 4 + 8 * row);
        const Destination to = {d_q,
                                view_index(d_q, w->pair.batch * g->key_splits + w->key_split,
                                           query.head, query.position, panel * PANEL_WIDTH),
                                query.real ? columns : 0, params->scale, false};
        if (adds)
            add_values(to, sums, PANEL_SUMS, row);
        else
            store_gradient(to, width, sums, PANEL_SUMS, row);
    }
}

DEVICE int32_t key_width(const Work *w, int32_t which) {
    return which ? w->params->direct.problem.v_width : w->params->direct.problem.qk_width;
}

DEVICE void add_key_sums(const Work *w, float (*sums)[VALUE_COUNT]) {
    const Geometry *g = &w->params->direct.geometry;
    const Vector *q = shared_at(w->slice * SLICE_VECTORS);
    NO_UNROLL
    for (int32_t piece = w->key_block * g->strips; piece < (w->key_block + 1) * g->strips;
         piece++, q += 2 * g->band) {
        if (!warp_any(seen_keys(w)[piece])) continue;
        UNROLL
        for (int32_t i = 0; i < 2; i++)
            add_sums(sums[i], VALUE_COUNT, load_piece(piece_at(w, piece) + i * PIECE_VECTORS, true),
                     q + i * g->band, key_width(w, i) - w->slice * V_WIDTH, ~0U);
    }
}

DEVICE void store_key_sums(const Work *w, const float *sums, int32_t which) {
    const DirectParams *params = &w->params->direct;
    const View *view = &w->params->sums[D_K + which];
    const int32_t entry = w->pair.batch * params->geometry.row_splits + w->row_split,
                  column = w->slice * V_WIDTH;
    UNROLL
    for (int32_t row = 0; view->dtype && row < 2; row++) {
        const int32_t key = w->first_key + 16 * w->key_block + lane_index() / 4 + 8 * row;
        const Destination to = {view, view_index(view, entry, w->pair.kv_head, key, column),
                                key < params->problem.k_len ? key_width(w, which) - column : 0,
                                which ? params->problem.kept_scale : params->scale, false};
        store_gradient(to, key_width(w, which), sums, VALUE_COUNT, row);
    }
}

DEVICE void take_key_tile(Work *w) {
    const DirectParams *params = &w->params->direct;
    const Geometry *g = &params->geometry;
    const int32_t pieces = g->strips * (g->keys >> 4), tile_rows = g->strips * WARP_ROWS,
                  panels = g->strips * ((params->problem.qk_width + PANEL_WIDTH - 1) / PANEL_WIDTH);
    const bool is_first = w->first_key == w->key_split * g->keys,
               holds = 16 * w->key_block < g->keys;
    float sums[2][VALUE_COUNT] = {{0}};
    NO_UNROLL
    for (int32_t i = 0; holds && i < 2; i++)
        copy_key_slice(shared_at(w->at.keys), 2 * w->key_block + i, w->slice, params, &w->pair,
                       w->first_key);
    NO_UNROLL
    for (w->first_row = w->row_split * tile_rows; w->first_row < w->pair.rows;
         w->first_row += g->row_splits * tile_rows) {
        const Range keys = keys_of_tile(params, &w->pair, w->first_row, g->strips);
        if (!is_first && (keys.end <= w->first_key || keys.begin >= w->first_key + g->keys))
            continue;
        if (is_first || w->pair.rows > g->row_splits * tile_rows)
            copy_rows(w); /* else it has them */
        await_copies();
        NO_UNROLL
        for (int32_t n = w->warp; n < (g->sharers > 1 ? g->warps : pieces); n += g->warps) {
            const uint32_t seen = take_piece(w, n, pieces);
            if (lane_index() == 0 && n < pieces) seen_keys(w)[n] = seen;
        }
        sync_block();
        /* From the last warp, which is the likeliest to hold no keys. */
        NO_UNROLL
        for (int32_t n = g->warps - 1 - w->warp; w->params->sums[D_Q].dtype && n < panels;
             n += g->warps)
            take_query_panel(w, n, !is_first);
        if (holds) add_key_sums(w, sums);
        sync_block();
    }
    if (!is_first) await_copies(); /* of keys that no row saw */
    UNROLL
    for (int32_t i = 0; holds && i < 2; i++)
        store_key_sums(w, sums[i], i);
}

KERNEL(KERNEL_NAME, DirectBackwardParams, MOST_THREADS, 1) {
    const Geometry *g = &params.direct.geometry;
    Work w = {&params, find_pair(&params.direct), backward_places(g, ELEMENT_BYTES),
              uniform_warp()};
    w.key_block = (int32_t)quotient(w.warp, params.direct.team);
    w.slice = w.warp - w.key_block * g->slices;
    w.key_split = (int32_t)quotient(w.pair.block, params.row_splits);
    w.row_split = w.pair.block - w.key_split * g->row_splits;
    NO_UNROLL
    for (w.first_key = w.key_split * g->keys; w.first_key < params.direct.problem.k_len;
         w.first_key += g->key_splits * g->keys)
        take_key_tile(&w);
}
