#include "core/validate.h"

#include <inttypes.h>

#define OF_ARGS(name, rank, use) \
    { #name, offsetof(Arguments, args.name), offsetof(Request, problem.name), rank, use }
#define OF_SCALE(name) \
    { #name, offsetof(Arguments, args.name), offsetof(Request, problem.name.each), 2, READ }
#define OF_EXTRAS(name, rank) \
    { #name, offsetof(Arguments, extras.name), offsetof(Request, problem.name), rank, READ }
#define OF_GRADIENTS(name, rank, use)                                    \
    {                                                                    \
        "d_" #name, offsetof(Arguments, gradients.d_##name),             \
            offsetof(Request, gradients.d_##name), rank, use, "t_" #name \
    }

const Operand rapt_operands[] = {OF_ARGS(q, 4, READ),
                                 OF_ARGS(k, 4, READ),
                                 OF_ARGS(v, 4, READ),
                                 OF_ARGS(out, 4, WRITTEN_FORWARD),
                                 OF_ARGS(lse, 3, WRITTEN_FORWARD),
                                 OF_ARGS(lse_rest, 3, WRITTEN_FORWARD),
                                 OF_ARGS(seed_offset, 1, READ),
                                 OF_ARGS(mask, 4, READ),
                                 OF_ARGS(bias, 4, READ),
                                 OF_ARGS(alibi, 2, READ),
                                 OF_ARGS(sinks, 2, READ),
                                 OF_ARGS(q_offsets, 1, READ),
                                 OF_ARGS(k_offsets, 1, READ),
                                 OF_ARGS(k_lengths, 1, READ),
                                 OF_ARGS(pages, 2, READ),
                                 OF_ARGS(tree_mask, 3, READ),
                                 OF_SCALE(k_scale),
                                 OF_SCALE(v_scale),
                                 OF_ARGS(indices, 4, READ),
                                 OF_ARGS(block_mask, 4, READ),
                                 OF_EXTRAS(partial_blocks, 4),
                                 OF_EXTRAS(partial_bits, 3),
                                 OF_GRADIENTS(out, 4, READ),
                                 OF_GRADIENTS(lse, 3, READ),
                                 OF_GRADIENTS(q, 4, WRITTEN_BACKWARD),
                                 OF_GRADIENTS(k, 4, WRITTEN_BACKWARD),
                                 OF_GRADIENTS(v, 4, WRITTEN_BACKWARD),
                                 OF_GRADIENTS(bias, 4, WRITTEN_BACKWARD),
                                 OF_GRADIENTS(sinks, 2, WRITTEN_BACKWARD)};

rapt_status rapt_read_arguments(const rapt_attention_args *args,
                                const rapt_gradient_args *gradients, Arguments *call) {
    TRY(rapt_read_struct("args", args, &call->args, sizeof *args,
                         END_OF(rapt_attention_args, pool)));
    call->gradients.size = 0;
    call->extras = (Extras){0};
    call->are_tangents = false;
    return gradients ? rapt_read_struct("gradients", gradients, &call->gradients, sizeof *gradients,
                                        END_OF(rapt_gradient_args, d_sinks))
                     : RAPT_OK;
}

rapt_status rapt_read_tangents(const rapt_tangent_args *tangents, Arguments *call) {
    rapt_tangent_args t;
    TRY(rapt_read_struct("tangents", tangents, &t, sizeof t, END_OF(rapt_tangent_args, t_lse)));
    call->gradients = (rapt_gradient_args){
        sizeof call->gradients, false, t.t_out, t.t_lse, t.t_q, t.t_k, t.t_v, t.t_bias, t.t_sinks};
    call->are_tangents = true;
    return RAPT_OK;
}

static rapt_status check_tensors(const rapt_attention_args *a) {
    TRY(rapt_check_tensor("q", &a->q, FLOAT_DTYPES, 4));
    uint32_t like_q = DTYPE_BIT(a->q.dtype), fp32 = DTYPE_BIT(RAPT_FLOAT32);
    const uint32_t narrower = like_q == fp32         ? HALF_DTYPES
                              : like_q & HALF_DTYPES ? DTYPE_BIT(RAPT_FLOAT8_E4M3)
                                                     : 0;
    TRY(rapt_check_tensor("k", &a->k, like_q | narrower, 4));
    TRY(rapt_check_tensor("v", &a->v, DTYPE_BIT(a->k.dtype), 4));
    TRY(rapt_check_tensor("out", &a->out, like_q | fp32, 4));
    TRY(check_optional("lse", &a->lse, fp32, 3));
    TRY(check_optional("lse_rest", &a->lse_rest, fp32, 3));
    TRY(check_optional("seed_offset", &a->seed_offset, DTYPE_BIT(RAPT_INT64), 1));
    TRY(check_optional("mask", &a->mask, DTYPE_BIT(RAPT_BOOL), ANY_RANK));
    TRY(check_optional("bias", &a->bias, like_q | fp32, ANY_RANK));
    TRY(check_optional("alibi", &a->alibi, FLOAT_DTYPES, ANY_RANK));
    TRY(check_optional("sinks", &a->sinks, FLOAT_DTYPES, ANY_RANK));
    TRY(check_optional("q_offsets", &a->q_offsets, INTEGER_DTYPES, 1));
    TRY(check_optional("k_offsets", &a->k_offsets, INTEGER_DTYPES, 1));
    TRY(check_optional("k_lengths", &a->k_lengths, INTEGER_DTYPES, 1));
    TRY(check_optional("tree_mask", &a->tree_mask, DTYPE_BIT(RAPT_BOOL), ANY_RANK));
    TRY(check_optional("indices", &a->indices, INTEGER_DTYPES, 4));
    TRY(check_optional("block_mask", &a->block_mask, DTYPE_BIT(RAPT_BOOL), ANY_RANK));
    return check_optional("pages", &a->pages, INTEGER_DTYPES, 2);
}

static rapt_status read_heads_and_widths(const rapt_attention_args *a, Problem *p) {
    p->heads = (int32_t)a->q.shape[HEAD];
    p->kv_heads = (int32_t)a->k.shape[HEAD];
    p->qk_width = (int32_t)a->q.shape[COLUMN];
    p->v_width = (int32_t)a->v.shape[COLUMN];
    if (p->kv_heads ? p->heads % p->kv_heads : p->heads)
        return INVALID("k has %d heads; expected a positive divisor of q's %d heads", p->kv_heads,
                       p->heads);
    if (p->qk_width > MAX_WIDTH)
        return INVALID("q has head width %d; expected at most %d", p->qk_width, MAX_WIDTH);
    if (p->v_width > MAX_WIDTH)
        return INVALID("v has head width %d; expected at most %d", p->v_width, MAX_WIDTH);
    return RAPT_OK;
}

static rapt_status read_queries(const rapt_attention_args *a, Problem *p) {
    p->sequences = p->batch = (int32_t)a->q.shape[BATCH];
    p->q_len = (int32_t)a->q.shape[ROW];
    if (!a->q_offsets.dtype) return RAPT_OK;
    if (a->q_offsets.shape[0] == 0)
        return INVALID("q_offsets is empty; expected one entry more than there are sequences");
    if (p->batch != 1) return INVALID("q has batch %d; expected 1 with q_offsets", p->batch);
    p->sequences = (int32_t)a->q_offsets.shape[0] - 1;
    return RAPT_OK;
}

static rapt_status read_keys(const rapt_attention_args *a, Problem *p) {
    const int64_t sequences = p->sequences;
    p->k_batch = p->sequences;
    p->k_len = p->k_rows = (int32_t)a->k.shape[ROW];
    if (a->k_lengths.dtype)
        TRY(rapt_check_shape("k_lengths", &a->k_lengths, &sequences, "(sequences)"));
    if (a->k_offsets.dtype) {
        if (a->pages.dtype) return INVALID("k_offsets and pages are both given; expected one");
        TRY(rapt_check_shape("k_offsets", &a->k_offsets, (int64_t[]){sequences + 1},
                             "(sequences + 1)"));
        p->k_batch = 1;
    }
    if (!a->pages.dtype) return RAPT_OK;
    const int64_t per_sequence = a->pages.shape[1];
    TRY(rapt_check_shape("pages", &a->pages, (int64_t[]){sequences, per_sequence},
                         "(sequences, pages of each)"));
    if (p->k_rows == 0) return INVALID("k has a page size of 0; expected at least 1");
    if (per_sequence * p->k_rows > INT32_MAX)
        return INVALID("pages lists %" PRId64 " pages of %d keys a sequence; expected fewer than "
                       "2^31 keys",
                       per_sequence, p->k_rows);
    p->k_batch = (int32_t)a->k.shape[BATCH];
    p->k_len = (int32_t)per_sequence * p->k_rows;
    return RAPT_OK;
}

static rapt_status check_shapes(const rapt_attention_args *a, const Problem *p) {
    const int64_t k[] = {p->k_batch, p->kv_heads, p->k_rows, p->qk_width};
    const int64_t v[] = {p->k_batch, p->kv_heads, p->k_rows, p->v_width};
    const int64_t out[] = {p->batch, p->heads, p->q_len, p->v_width};
    const int64_t scores[] = {p->batch, p->heads, p->q_len, p->k_len};
    const int64_t slopes[] = {p->sequences, p->heads};
    const char *scores_meaning = "(batch, heads, queries, keys)";
    TRY(rapt_check_shape("k", &a->k, k, "(batch, K/V heads, keys, q's width)"));
    TRY(rapt_check_shape("v", &a->v, v, "(batch, k's heads, k's length, width)"));
    TRY(rapt_check_shape("out", &a->out, out, "(batch, heads, queries, v's width)"));
    if (a->lse.dtype) TRY(rapt_check_shape("lse", &a->lse, out, "(batch, heads, queries)"));
    if (a->lse_rest.dtype)
        TRY(rapt_check_shape("lse_rest", &a->lse_rest, out, "(batch, heads, queries)"));
    if (a->seed_offset.dtype)
        TRY(rapt_check_shape("seed_offset", &a->seed_offset, (int64_t[]){1}, "(1)"));
    if (a->mask.dtype) TRY(rapt_check_broadcast("mask", &a->mask, 4, scores, scores_meaning));
    if (a->bias.dtype) TRY(rapt_check_broadcast("bias", &a->bias, 4, scores, scores_meaning));
    if (a->alibi.dtype)
        TRY(rapt_check_broadcast("alibi", &a->alibi, 2, slopes, "(sequences, heads)"));
    if (a->sinks.dtype) TRY(rapt_check_broadcast("sinks", &a->sinks, 1, slopes + 1, "(heads)"));
    return RAPT_OK;
}

static rapt_status read_tree(const rapt_attention_args *a, Problem *p) {
    const rapt_tensor *tree = &a->tree_mask;
    if (!tree->dtype) return RAPT_OK;
    if (tree->rank < 2) return INVALID("tree_mask has rank %d; expected 2 or 3", tree->rank);
    const int64_t n = a->q_offsets.dtype
                          ? max_i64(tree->shape[tree->rank - 1], tree->shape[tree->rank - 2])
                          : p->q_len;
    p->tree_size = (int32_t)min_i64(n, p->q_len);
    return rapt_check_broadcast("tree_mask", tree, 3, (int64_t[]){p->sequences, n, n},
                                "(sequences, queries, queries)");
}

static rapt_status read_indices(const rapt_attention_args *a, Problem *p) {
    if (!a->indices.dtype) return RAPT_OK;
    p->listed_keys = (int32_t)a->indices.shape[COLUMN];
    return rapt_check_broadcast("indices", &a->indices, 4,
                                (int64_t[]){p->batch, p->kv_heads, p->q_len, p->listed_keys},
                                "(batch, K/V heads, queries, listed keys)");
}

static rapt_status read_blocks(const Arguments *call, Problem *p) {
    const rapt_attention_args *a = &call->args;
    const int32_t rows = p->block_rows = a->block_rows, keys = p->block_keys = a->block_keys;
    if (!a->block_mask.dtype)
        return rows || keys ? INVALID("block_mask is absent; expected one with a block size")
                            : RAPT_OK;
    if (rows <= 0 || keys <= 0 || rows % 64 || keys % 64)
        return INVALID("block_mask has blocks of %d queries and %d keys; expected a block size in "
                       "positive multiples of 64",
                       rows, keys);
    const int64_t blocks[] = {p->batch, p->heads, ceil_div(p->q_len, rows),
                              ceil_div(p->k_len, keys)};
    const char *meaning = "(batch, heads, blocks of queries, blocks of keys)";
    if (call->extras.partial_blocks.dtype)
        TRY(rapt_check_broadcast("partial_blocks", &call->extras.partial_blocks, 4, blocks,
                                 meaning));
    return rapt_check_broadcast("block_mask", &a->block_mask, 4, blocks, meaning);
}

bool rapt_shares_kv(const rapt_attention_args *a) {
    const int64_t qk_width = a->k.shape[COLUMN], v_width = a->v.shape[COLUMN];
    if (qk_width <= 256 || a->k.data != a->v.data || v_width > qk_width - !a->k.data) return false;
    for (int32_t i = BATCH; i <= COLUMN; i++)
        if (a->v.shape[i] > 1 && a->k.stride[i] != a->v.stride[i]) return false;
    return true;
}

static rapt_status read_window_side(const char *name, bool given, int64_t keys, int32_t *bound) {
    if (given && keys < 0) return INVALID("%s is %" PRId64 "; expected 0 or more", name, keys);
    *bound = given ? clamp_to_i32(keys, 0, UNBOUNDED) : UNBOUNDED;
    return RAPT_OK;
}

static rapt_status read_options(const rapt_attention_args *a, Problem *p) {
    if (a->has_scale && !isfinite((float)a->scale))
        return INVALID("scale is %g; expected a finite float", a->scale);
    if (a->softcap != 0 && !(a->softcap > 0 && isnormal((float)a->softcap)))
        return INVALID("softcap is %g; expected a positive finite float, or 0 for none",
                       a->softcap);
    if (a->causal > RAPT_CAUSAL_BOTTOM_RIGHT)
        return INVALID("causal is %d; expected a rapt_causal", a->causal);
    TRY(read_window_side("window_left", a->has_window_left, a->window_left, &p->left));
    TRY(read_window_side("window_right", a->has_window_right, a->window_right, &p->right));
    if (a->causal) p->right = 0;
    p->bottom_right = a->causal != RAPT_CAUSAL_TOP_LEFT;
    p->scale = a->has_scale ? a->scale : 1 / sqrt(max_i32(p->qk_width, 1));
    p->softcap = a->softcap;
    p->precise = a->precise && dtype_bytes(a->q.dtype) == 2;
    p->batch_invariant = a->batch_invariant;
    if (!(a->dropout >= 0 && a->dropout <= 1))
        return INVALID("dropout is %g; expected 0 to 1", a->dropout);
    p->seed = a->seed;
    p->dropout_threshold = (uint32_t)(a->dropout * 0x1p31);
    p->kept_scale = a->dropout < 1 ? (float)(1 / (1 - a->dropout)) : 0;
    TRY(rapt_read_cache_scale("k_scale", &a->k_scale, a->k_scale_value, p, a->k.dtype,
                              &p->k_scale));
    return rapt_read_cache_scale("v_scale", &a->v_scale, a->v_scale_value, p, a->v.dtype,
                                 &p->v_scale);
}

static rapt_status check_gradient(const char *name, const rapt_tensor *gradient,
                                  const rapt_tensor *of, uint32_t dtypes) {
    if (!is_given(gradient)) return RAPT_OK;
    if (!is_given(of)) return INVALID("%s is given; expected %s too", name, name + 2);
    TRY(rapt_check_tensor(name, gradient, dtypes, of->rank));
    return rapt_check_shape(name, gradient, of->shape, "that of the tensor that it belongs to");
}

static rapt_status check_differentiable(const rapt_attention_args *a, const char *wanted) {
    if (a->pages.dtype)
        return INVALID("pages is given; expected keys that are not paged, for %s", wanted);
    if (a->k.dtype == RAPT_FLOAT8_E4M3)
        return INVALID("k has dtype float8_e4m3fn; expected 16 bits or more, for %s", wanted);
    if (a->tree_mask.dtype) return INVALID("tree_mask is given; expected a mask, for %s", wanted);
    if (a->indices.dtype) return INVALID("indices is given; expected a mask, for %s", wanted);
    if (!a->lse.dtype)
        return INVALID("lse is absent; expected the one that the forward call wrote");
    return RAPT_OK;
}

static rapt_status check_gradients(const rapt_attention_args *a, const rapt_gradient_args *g) {
    const uint32_t like_q = DTYPE_BIT(a->q.dtype), fp32 = DTYPE_BIT(RAPT_FLOAT32);
    const uint32_t wide = fp32 | (like_q & DTYPE_BIT(RAPT_FLOAT64));
    TRY(check_differentiable(a, "gradients"));
    if (!is_given(&g->d_out)) return INVALID("d_out is absent; expected the gradient of out");
    TRY(check_gradient("d_out", &g->d_out, &a->out, like_q));
    TRY(check_gradient("d_lse", &g->d_lse, &a->lse, fp32));
    TRY(check_gradient("d_q", &g->d_q, &a->q, like_q | fp32));
    TRY(check_gradient("d_k", &g->d_k, &a->k, like_q | fp32));
    TRY(check_gradient("d_v", &g->d_v, &a->v, like_q | fp32));
    TRY(check_gradient("d_bias", &g->d_bias, &a->bias, wide));
    return check_gradient("d_sinks", &g->d_sinks, &a->sinks, wide);
}

static rapt_status check_tangents(const rapt_attention_args *a, const rapt_gradient_args *t) {
    const uint32_t like_q = DTYPE_BIT(a->q.dtype), like_k = DTYPE_BIT(a->k.dtype),
                   fp32 = DTYPE_BIT(RAPT_FLOAT32);
    TRY(check_differentiable(a, "tangents"));
    if (!is_given(&t->d_out))
        return INVALID("t_out is absent; expected a place for the tangent of out");
    TRY(check_gradient("t_q", &t->d_q, &a->q, like_q));
    TRY(check_gradient("t_k", &t->d_k, &a->k, like_k));
    TRY(check_gradient("t_v", &t->d_v, &a->v, like_k));
    TRY(check_gradient("t_bias", &t->d_bias, &a->bias, like_q | fp32));
    TRY(check_gradient("t_sinks", &t->d_sinks, &a->sinks, FLOAT_DTYPES));
    TRY(check_gradient("t_out", &t->d_out, &a->out, like_q | fp32));
    return check_gradient("t_lse", &t->d_lse, &a->lse, fp32);
}

static uint32_t features_of(const Problem *p, const Gradients *g) {
    const bool fp8 = p->k.dtype == RAPT_FLOAT8_E4M3;
#define IF(condition, name) ((condition) ? FEATURE_##name : 0)
    return IF(p->left != UNBOUNDED || p->right != UNBOUNDED, BOUNDS) | IF(p->mask.dtype, MASK) |
           IF(p->sinks.dtype, SINKS) | IF(p->q_offsets.dtype || p->k_offsets.dtype, OFFSETS) |
           IF(p->k_lengths.dtype || p->pages.dtype, CACHE) |
           IF(p->k.dtype != p->q.dtype && !fp8, NARROW_KV) | IF(fp8, FP8_KV) |
           IF(p->tree_size, TREE_MASK) | IF(p->indices.dtype, INDICES) |
           IF(p->block_mask.dtype, BLOCK_MASK) | IF(p->bias.dtype, BIAS) |
           IF(p->alibi.dtype, ALIBI) | IF(p->softcap != 0, SOFTCAP) |
           IF(p->dropout_threshold, DROPOUT) |
           IF(!(p->scale > 0x1p-60 && p->scale < 0x1p60), ANY_SCALE) |
           IF(p->batch_invariant, BATCH_INVARIANT) | IF(p->precise, PRECISE) |
           IF(p->lse_rest.dtype, LSE_REST) | IF(!p->k_len || !p->k_batch, NO_KEYS) |
           IF(!p->qk_width, EMPTY_QK) | IF(!p->v_width, EMPTY_V) |
           IF(g->d_bias.dtype && !g->are_tangents, D_BIAS) | IF(g->deterministic, DETERMINISTIC);
}

static void read_views(const Arguments *call, Request *r) {
    Problem *p = &r->problem;
    for (int32_t i = 0; i < count_operands(call); i++)
        if (tensor_of(call, i)->dtype)
            *(View *)((char *)r + rapt_operands[i].view) =
                rapt_view_of(tensor_of(call, i), rapt_operands[i].rank);
    /* Expanded heads of K and V are shared heads, but each has a derivative of its own. */
    if (!call->gradients.size && !p->k.stride[HEAD] && !p->v.stride[HEAD] &&
        !p->k_scale.each.stride[HEAD] && !p->v_scale.each.stride[HEAD] && !p->indices.stride[HEAD])
        p->kv_heads = 1;
    p->group = max_i32(p->heads / max_i32(p->kv_heads, 1), 1);
    r->gradients.deterministic = call->gradients.size && call->gradients.deterministic;
    r->gradients.are_tangents = mode_of_call(call) == MODE_TANGENT;
    p->shares_kv = rapt_shares_kv(&call->args);
    p->features = features_of(p, &r->gradients) | IF(call->extras.score_function, OWN_SCORES);
}

/* Broadcast dimensions let a small tensor claim more rows than any counter holds. */
static rapt_status check_size(const Problem *p) {
    double rows = (double)p->batch * p->heads * ((double)p->q_len + p->sequences);
    if (rows < 0x1p62) return RAPT_OK;
    return INVALID("q has %d x %d x %d rows; expected fewer than 2^62", p->batch, p->heads,
                   p->q_len);
}

rapt_status rapt_validate(const Arguments *call, Request *request) {
    const rapt_attention_args *args = &call->args;
    Problem *problem = &request->problem;
    *request = (Request){.backend = args->backend, .has_workspace = true};
    TRY(check_tensors(args));
    TRY(read_heads_and_widths(args, problem));
    TRY(read_queries(args, problem));
    TRY(read_keys(args, problem));
    TRY(check_shapes(args, problem));
    TRY(read_tree(args, problem));
    TRY(read_indices(args, problem));
    TRY(read_blocks(call, problem));
    TRY(read_options(args, problem));
    TRY(check_size(problem));
    if (mode_of_call(call) == MODE_BACKWARD) TRY(check_gradients(args, &call->gradients));
    if (mode_of_call(call) == MODE_TANGENT) TRY(check_tangents(args, &call->gradients));
    read_views(call, request);
    if (args->threads < 0) return INVALID("threads is %d; expected 0 or more", args->threads);
    TRY(rapt_open_device(args->device, args->device_index, &request->device));
    if (args->device == RAPT_CPU && args->threads) request->device.processors = args->threads;
    if (rapt_backend_name(args->backend)) return RAPT_OK;
    return INVALID("backend is %d; expected a rapt_backend", args->backend);
}

static rapt_status check_offsets(const char *name, const View *offsets, int32_t sequences,
                                 int32_t length) {
    int64_t previous = 0;
    for (int32_t i = 0; offsets->dtype && i <= sequences; i++) {
        int64_t offset = load_integer(offsets, i * offsets->stride[0]);
        if (offset < previous || offset > length)
            return INVALID("%s[%d] is %" PRId64 "; expected %" PRId64 " to %d, as offsets rise "
                           "within the packed length",
                           name, i, offset, previous, length);
        previous = offset;
    }
    return RAPT_OK;
}

rapt_status rapt_check_page(const Problem *p, const Sequence *s, int32_t key) {
    if (locate_key(p, s, key).batch >= 0) return RAPT_OK;
    const int32_t entry = key / p->k_rows;
    return INVALID(
        "pages[%d][%d] is %" PRId64 "; expected 0 to %d, the cache's last page", s->k_batch, entry,
        load_integer(&p->pages, view_index(&p->pages, s->k_batch, entry, 0, 0)), p->k_batch - 1);
}

static rapt_status check_cache(const Problem *p, int32_t index) {
    Sequence s = sequence_at(p, index);
    if (p->k_lengths.dtype) {
        int64_t used = load_integer(&p->k_lengths, index * p->k_lengths.stride[0]);
        if (used != s.k_len)
            return INVALID("k_lengths[%d] is %" PRId64 "; expected 0 to the capacity, %d", index,
                           used, used > 0 ? s.k_len : p->k_len);
    }
    const Range keys = visible_keys(p, &s, 0, s.q_len - 1);
    if (!p->pages.dtype || !s.q_len || keys.begin == keys.end) return RAPT_OK;
    for (int32_t i = keys.begin / p->k_rows; i < ceil_div(keys.end, p->k_rows); i++)
        TRY(rapt_check_page(p, &s, i * p->k_rows));
    return RAPT_OK;
}

static rapt_status check_listed_keys(const Problem *p, int32_t index) {
    const Sequence s = sequence_at(p, index);
    for (int32_t head = 0; head < (p->indices.stride[HEAD] ? p->kv_heads : 1); head++)
        for (int32_t query = 0; query < s.q_len; query++)
            for (int32_t slot = 0; slot < p->listed_keys; slot++) {
                const int64_t key = listed_key(p, &s, head, query, slot);
                if (key < -1 || key >= s.k_len)
                    return INVALID("indices[%d][%d][%d][%d] is %" PRId64 "; expected -1, or one of "
                                   "the sequence's %d keys",
                                   s.q_batch, head, s.q_start + query, slot, key, s.k_len);
            }
    return RAPT_OK;
}

rapt_status rapt_check_indices(const Problem *p) {
    TRY(check_offsets("q_offsets", &p->q_offsets, p->sequences, p->q_len));
    TRY(check_offsets("k_offsets", &p->k_offsets, p->sequences, p->k_len));
    for (int32_t i = 0; (p->k_lengths.dtype || p->pages.dtype) && i < p->sequences; i++)
        TRY(check_cache(p, i));
    for (int32_t i = 0; p->listed_keys && p->kv_heads && i < p->sequences; i++)
        TRY(check_listed_keys(p, i));
    return RAPT_OK;
}

/* A tangent goes the other way from the gradient whose place it takes. */
static Argument argument_of(const Arguments *call, int32_t index) {
    const Operand *o = &rapt_operands[index];
    const rapt_tensor *tensor = tensor_of(call, index);
    if (!call->gradients.size) return (Argument){o->name, tensor, o->use == WRITTEN_FORWARD};
    if (call->are_tangents && o->tangent_name)
        return (Argument){o->tangent_name, tensor, o->use == READ};
    return (Argument){o->name, tensor, o->use == WRITTEN_BACKWARD};
}

rapt_status rapt_check_call_memory(const Arguments *call, const Device *device, bool checks_places,
                                   uint64_t workspace_bytes, const Argument *more, int32_t count) {
    const rapt_attention_args *a = &call->args;
    if (a->workspace_bytes < workspace_bytes)
        return INVALID("workspace_bytes is %" PRIu64 "; expected at least %" PRIu64
                       ", from the call's workspace function",
                       a->workspace_bytes, workspace_bytes);
    const rapt_tensor workspace = {a->workspace, RAPT_BOOL, 1, {(int64_t)workspace_bytes}, {1}};
    Argument arguments[OPERANDS + 1 + MOST_MORE_ARGUMENTS], *next = arguments;
    for (int32_t i = 0; i < count_operands(call); i++)
        if (tensor_of(call, i)->dtype) *next++ = argument_of(call, i);
    *next++ = (Argument){"workspace", &workspace, true};
    for (int32_t i = 0; i < count; i++)
        *next++ = more[i];
    return rapt_check_memory(checks_places ? device : NULL, arguments, (int32_t)(next - arguments));
}

Resources rapt_resources_of(const rapt_attention_args *a, uint64_t workspace_bytes) {
    char *aligned = workspace_bytes
                        ? (char *)a->workspace + -(uintptr_t)a->workspace % WORKSPACE_ALIGNMENT
                        : NULL;
    return (Resources){aligned, a->stream, a->parallel_for, a->pool};
}
