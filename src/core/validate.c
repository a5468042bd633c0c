#include "core/validate.h"

#include "core/device.h"
#include <inttypes.h>

static rapt_status check_tensors(const rapt_attention_args *a) {
    TRY(rapt_check_tensor("q", &a->q, FLOAT_DTYPES, 4));
    uint32_t like_q = DTYPE_BIT(a->q.dtype), fp32 = DTYPE_BIT(RAPT_FLOAT32);
    TRY(rapt_check_tensor("k", &a->k, like_q == fp32 ? fp32 | HALF_DTYPES : like_q, 4));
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
    return check_optional("pages", &a->pages, INTEGER_DTYPES, 2);
}

static rapt_status read_heads_and_widths(const rapt_attention_args *a, Problem *p) {
    p->heads = (int32_t)a->q.shape[HEAD];
    p->kv_heads = (int32_t)a->k.shape[HEAD];
    p->qk_width = (int32_t)a->q.shape[COLUMN];
    p->v_width = (int32_t)a->v.shape[COLUMN];
    if (p->kv_heads == 0 || p->heads % p->kv_heads)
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
    p->first_skipped = p->last_skipped = 0;
    p->dropout_threshold = (uint32_t)(a->dropout * 0x1p31);
    p->kept_scale = a->dropout < 1 ? (float)(1 / (1 - a->dropout)) : 0;
    return RAPT_OK;
}

static void read_views(const rapt_attention_args *a, Problem *p) {
    p->q = rapt_view_of(&a->q, 4);
    p->k = rapt_view_of(&a->k, 4);
    p->v = rapt_view_of(&a->v, 4);
    p->out = rapt_view_of(&a->out, 4);
    p->lse = rapt_view_of(&a->lse, 3);
    p->lse_rest = rapt_view_of(&a->lse_rest, 3);
    p->seed_offset = rapt_view_of(&a->seed_offset, 1);
    p->mask = rapt_view_of(&a->mask, 4);
    p->bias = rapt_view_of(&a->bias, 4);
    p->alibi = rapt_view_of(&a->alibi, 2);
    p->sinks = rapt_view_of(&a->sinks, 2);
    p->q_offsets = rapt_view_of(&a->q_offsets, 1);
    p->k_offsets = rapt_view_of(&a->k_offsets, 1);
    p->k_lengths = rapt_view_of(&a->k_lengths, 1);
    p->pages = rapt_view_of(&a->pages, 2);
    if (p->k.stride[HEAD] == 0 && p->v.stride[HEAD] == 0) p->kv_heads = 1;
    p->group = max_i32(p->heads / p->kv_heads, 1);
}

/* Broadcast dimensions let a small tensor claim more rows than any counter holds. */
static rapt_status check_size(const Problem *p) {
    double rows = (double)p->batch * p->heads * ((double)p->q_len + p->sequences);
    if (rows < 0x1p62) return RAPT_OK;
    return INVALID("q has %d x %d x %d rows; expected fewer than 2^62", p->batch, p->heads,
                   p->q_len);
}

rapt_status rapt_read_attention(const rapt_attention_args *given, rapt_attention_args *args,
                                Problem *problem) {
    TRY(rapt_read_struct("args", given, args, sizeof *args, END_OF(rapt_attention_args, pool)));
    TRY(check_tensors(args));
    TRY(read_heads_and_widths(args, problem));
    TRY(read_queries(args, problem));
    TRY(read_keys(args, problem));
    TRY(check_shapes(args, problem));
    TRY(read_options(args, problem));
    read_views(args, problem);
    return check_size(problem);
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
    if (!p->pages.dtype || keys.begin == keys.end) return RAPT_OK;
    for (int32_t i = keys.begin / p->k_rows; i < ceil_div(keys.end, p->k_rows); i++)
        TRY(rapt_check_page(p, &s, i * p->k_rows));
    return RAPT_OK;
}

rapt_status rapt_check_indices(const Problem *p) {
    TRY(check_offsets("q_offsets", &p->q_offsets, p->sequences, p->q_len));
    TRY(check_offsets("k_offsets", &p->k_offsets, p->sequences, p->k_len));
    for (int32_t i = 0; (p->k_lengths.dtype || p->pages.dtype) && i < p->sequences; i++)
        TRY(check_cache(p, i));
    return RAPT_OK;
}

rapt_status rapt_check_attention_memory(const rapt_attention_args *a, const Device *device,
                                        uint64_t workspace_bytes, bool writes_results,
                                        const Argument *more, int32_t count) {
    enum { OWN = 16 };
    if (a->workspace_bytes < workspace_bytes)
        return INVALID("workspace_bytes is %" PRIu64 "; expected at least %" PRIu64
                       ", from the call's workspace function",
                       a->workspace_bytes, workspace_bytes);
    const rapt_tensor workspace = {a->workspace, RAPT_BOOL, 1, {(int64_t)workspace_bytes}, {1}};
    Argument arguments[OWN + MOST_MORE_ARGUMENTS] = {
        {"q", &a->q},
        {"k", &a->k},
        {"v", &a->v},
        {"out", &a->out, writes_results},
        {"lse", &a->lse, writes_results},
        {"lse_rest", &a->lse_rest, writes_results},
        {"seed_offset", &a->seed_offset},
        {"mask", &a->mask},
        {"bias", &a->bias},
        {"alibi", &a->alibi},
        {"sinks", &a->sinks},
        {"q_offsets", &a->q_offsets},
        {"k_offsets", &a->k_offsets},
        {"k_lengths", &a->k_lengths},
        {"pages", &a->pages},
        {"workspace", &workspace, true},
    };
    for (int32_t i = 0; i < count; i++)
        arguments[OWN + i] = more[i];
    return rapt_check_memory(rapt_platform_of(device->kind), device, a->stream, arguments,
                             OWN + count);
}

Resources rapt_resources_of(const rapt_attention_args *a, uint64_t workspace_bytes) {
    char *aligned = workspace_bytes
                        ? (char *)a->workspace + -(uintptr_t)a->workspace % WORKSPACE_ALIGNMENT
                        : NULL;
    return (Resources){aligned, a->stream, a->parallel_for, a->pool};
}
