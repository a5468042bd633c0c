/* Fills a case's tensors. A value depends on its coordinates alone, not on the layout. */
#include "case.h"

#include <float.h>

uint32_t mix(uint32_t state, uint32_t x) {
    uint64_t product = ((uint64_t)state << 32 | x) * 0x9e3779b97f4a7c15U + 1;
    product = (product ^ product >> 29) * 0xbf58476d1ce4e5b9U;
    return (uint32_t)(product >> 32);
}

static uint32_t hash(const Case *c, int32_t tensor, const int32_t *at) {
    return mix(mix(mix(mix(mix(c->seed, tensor), at[0]), at[1]), at[2]), at[3]);
}

static double normal(uint32_t bits) {
    return sqrt(-2 * log((bits + 1.0) / 0x1p32)) * cos(mix(bits, 0) * (2 * M_PI / 0x1p32));
}

static double overlay_value(const Case *c, int32_t tensor, const int32_t *at) {
    const Overlay *overlay = tensor == MASK ? &c->mask : &c->bias;
    const uint32_t bits = hash(c, tensor, at);
    const int32_t region[] = {at[BATCH], at[HEAD], at[ROW] / 200, at[COLUMN] / 170};
    const uint32_t kind = overlay->pattern == BLOCKS ? hash(c, tensor + TENSORS, region) % 5 : 4;
    if (overlay->pattern == LOWEST) return at[ROW] % 2 ? -FLT_MAX : -1e9;
    const int32_t key = overlay->pattern == UNSEEN ? at[COLUMN] % 7 : 0;
    const bool hidden = (overlay->pattern != SMOOTH &&
                         (kind < 2 || (kind == 4 && bits % 3 == 0 &&
                                       !(tensor == BIAS && overlay->pattern == UNSEEN)))) ||
                        key == 1 || (key == 3 && at[ROW] >= at[COLUMN]) ||
                        (key == 5 && at[ROW] % 2 == (tensor == MASK));
    if (tensor == MASK) return hidden ? 0 : 1U << bits / 3 % 8;
    return hidden ? -INFINITY : kind == 4 ? normal(bits) : 0;
}

static bool hides(const Case *c, int32_t tensor, const int32_t *place) {
    const Overlay *overlay = tensor == MASK ? &c->mask : &c->bias;
    int32_t at[4];
    for (int32_t i = 0; i < 4; i++)
        at[i] = overlay->broadcast >> i & 1 ? 0 : place[i];
    return overlay->pattern && overlay_value(c, tensor, at) == (tensor == MASK ? 0 : -INFINITY);
}

static int32_t sequence_count(const Case *c) { return c->sequences ? c->sequences : c->batch; }
static bool packs_keys(const Case *c) { return c->sequences && !c->page_size; }

/* Column 1 is hidden from every query. */
static bool is_in_tree(const Case *c, int32_t sequence, int32_t query, int32_t key) {
    return key != 1 && hash(c, TREE_MASK, (int32_t[]){sequence, query, key, 0}) % 3;
}

/* Takes a block's coordinates. The second column of blocks is hidden from every query. */
static bool keeps_block(const Case *c, const int32_t *place) {
    int32_t at[4];
    for (int32_t i = 0; i < 4; i++)
        at[i] = c->block_broadcast >> i & 1 ? 0 : place[i];
    return at[COLUMN] != 1 && hash(c, BLOCK_MASK, at) % 3;
}

static bool is_in_kept_block(const Case *c, const int32_t *at) {
    return !c->block_rows ||
           keeps_block(c, (int32_t[]){at[BATCH], at[HEAD], at[ROW] / c->block_rows,
                                      at[COLUMN] / c->block_keys});
}

static int32_t count_keys(const Case *c, int32_t sequence) {
    if (c->has_lengths) return c->k_lengths[sequence % MAX_SEQUENCES];
    return packs_keys(c) ? c->k_offsets[sequence + 1] - c->k_offsets[sequence] : c->k_len;
}

/* Every fifth key is never listed, nor is any by every seventh query. On a GPU, a number past the
 * length stands for -1. Even seeds give all K/V heads one list. */
static int32_t listed_key_at(const Case *c, const int32_t *at, bool plain) {
    int32_t sequence = c->sequences ? 0 : at[BATCH];
    while (sequence + 1 < c->sequences && at[ROW] >= c->q_offsets[sequence + 1])
        sequence++;
    const int32_t keys = count_keys(c, sequence),
                  key = (int32_t)(hash(c, INDICES, at) % max_i32(keys, 1));
    if (keys && key % 5 != 2 && at[ROW] % 7 != 3) return key;
    return plain || target.device == RAPT_CPU || at[COLUMN] % 2 ? -1 : keys + at[COLUMN];
}

/* Whether no query sees a key. `batch` is its sequence, unless keys are packed. With `by_position`
 * only lengths, causality and the window count. */
static bool is_padding(const Case *c, int32_t batch, int32_t kv_head, int32_t key,
                       bool by_position) {
    int32_t index = batch, first_key = 0;
    if (packs_keys(c)) {
        for (index = 0; index < c->sequences && key >= c->k_offsets[index + 1];)
            index++;
        if (index == c->sequences || key < c->k_offsets[0]) return true;
        first_key = c->k_offsets[index];
    }
    if (!by_position && c->listed_keys && (key - first_key) % 5 == 2) return true;
    const int32_t keys = count_keys(c, index);
    const int32_t first_row = c->sequences ? c->q_offsets[index] : 0,
                  group = c->heads / c->kv_heads;
    const int32_t rows = c->sequences ? c->q_offsets[index + 1] - first_row : c->q_len;
    for (int32_t row = rows - 1; key - first_key < keys && row >= 0; row--) {
        const int32_t ahead =
            key - first_key - row - (c->causal == RAPT_CAUSAL_TOP_LEFT ? 0 : keys - rows);
        if ((c->causal && ahead > 0) || (c->right_span && ahead >= c->right_span) ||
            (c->left_span && -ahead >= c->left_span))
            continue;
        const int32_t in_tree = key - first_key - (keys - rows);
        if (!by_position && rows <= c->tree_size && in_tree >= 0 &&
            !is_in_tree(c, index, row, in_tree))
            continue;
        for (int32_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
            const int32_t at[] = {c->sequences ? 0 : batch, head, first_row + row, key};
            if (by_position ||
                (!hides(c, MASK, at) && !hides(c, BIAS, at) && is_in_kept_block(c, at)))
                return false;
        }
    }
    return true;
}

static double input_value(const Case *c, int32_t tensor, const int32_t *at) {
    const double x = normal(hash(c, tensor, at));
    if (tensor >= V || c->data == NORMAL) return x;
    if (c->data == NAN_IN_QUERY) return tensor == Q && at[ROW] == 1 && at[COLUMN] == 0 ? NAN : x;
    if (at[COLUMN]) return 0;
    if (c->data == FAR_BELOW_ZERO) return tensor == Q ? 256 : at[ROW] ? -220 : -200;
    if (c->data == ENORMOUS) return tensor == Q ? 57344 : at[ROW] == 7 ? 57344 : 49152;
    return tensor == Q ? (at[HEAD] % 2 ? -1 : 1) : at[ROW] / 8.0;
}

/* Pages are used back to front, so the table is its own inverse. */
static int32_t mirror_page(const Case *c, int32_t page) {
    return sequence_count(c) * (c->k_len / c->page_size) - 1 - page;
}

static double cache_value(const Case *c, int32_t tensor, const int32_t *stored, bool plain) {
    int32_t at[] = {stored[BATCH], stored[HEAD], stored[ROW], stored[COLUMN]};
    if (c->page_size) {
        const int32_t entry = mirror_page(c, stored[BATCH]), entries = c->k_len / c->page_size;
        at[BATCH] = entry / entries;
        at[ROW] += entry % entries * c->page_size;
    }
    static _Thread_local bool row_is_padding; /* a row's columns come in order */
    if (!at[COLUMN]) row_is_padding = is_padding(c, at[BATCH], at[HEAD], at[ROW], false);
    if (row_is_padding) return plain ? 0 : at[ROW] % 2 ? NAN : INFINITY;
    return input_value(c, tensor, at);
}

/* A page that no query reaches may have any number. */
static double page_number(const Case *c, int32_t sequence, int32_t entry, bool plain) {
    for (int32_t key = entry * c->page_size; key < (entry + 1) * c->page_size; key++)
        if (plain || !is_padding(c, sequence, 0, key, true))
            return mirror_page(c, sequence * (c->k_len / c->page_size) + entry);
    return entry % 2 ? -5 : 1e9;
}

static double value_of(const Case *c, int32_t tensor, const int32_t *at, bool plain) {
    switch (tensor) {
    case D_OUT:
    case D_LSE: return normal(hash(c, tensor, at));
    case Q: return input_value(c, Q, at);
    case K:
    case V: return cache_value(c, tensor, at, plain);
    case MASK:
    case BIAS: return overlay_value(c, tensor, at);
    case ALIBI: return 0.01 * (hash(c, tensor, at) % 16);
    case SINKS: return at[0] == 2 ? -INFINITY : 3 * normal(hash(c, tensor, at));
    case Q_OFFSETS: return c->q_offsets[at[0]];
    case K_OFFSETS: return c->k_offsets[at[0]];
    case TREE_MASK: return is_in_tree(c, at[0], at[1], at[2]);
    case INDICES: return listed_key_at(c, at, plain);
    case BLOCK_MASK: return keeps_block(c, at);
    case K_SCALE:
    case V_SCALE: return 0.3 + 0.1 * (hash(c, tensor, at) % 8);
    case K_LENGTHS: return count_keys(c, at[0]);
    default: return page_number(c, at[0], at[1], plain);
    }
}

static Tensor new_broadcast(int32_t dtype, int64_t *shape, int32_t broadcast, Layout layout) {
    for (int32_t i = 0; i < 4; i++)
        if (broadcast >> i & 1) shape[i] = 1;
    return new_tensor(dtype, 4, shape, layout);
}

static Tensor new_overlay(const Case *c, const Overlay *overlay, int32_t dtype, bool plain) {
    int64_t shape[] = {c->batch, c->heads, c->q_len, c->k_len};
    if (!overlay->pattern) return (Tensor){0};
    return new_broadcast(dtype, shape, overlay->broadcast, plain ? DENSE : overlay->layout);
}

#define NEW(dtype, layout, ...)                                           \
    new_tensor(dtype, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), \
               (int64_t[]){__VA_ARGS__}, plain ? DENSE : (layout))

static void allocate_tensors(const Case *c, bool plain, Tensor *t) {
    const int32_t v_width = c->v_width ? c->v_width : c->width, sequences = sequence_count(c);
    const int32_t cache_dtype = c->cache_dtype ? c->cache_dtype : c->dtype;
    const int32_t k_rows = c->page_size ? c->page_size : c->k_len;
    const int32_t k_batch = c->page_size ? sequences * (c->k_len / k_rows) : c->batch;
    const int32_t integer = c->seed % 2 ? RAPT_INT64 : RAPT_INT32;
    t[Q] = NEW(c->dtype, c->q_layout, c->batch, c->heads, c->q_len, c->width);
    t[K] = NEW(cache_dtype, c->k_layout, k_batch, c->kv_heads, k_rows, c->width);
    if (!c->latent) t[V] = NEW(cache_dtype, c->v_layout, k_batch, c->kv_heads, k_rows, v_width);
    t[OUT] = NEW(c->fp32_out ? RAPT_FLOAT32 : c->dtype, c->out_layout, c->batch, c->heads, c->q_len,
                 v_width);
    t[LSE] = NEW(RAPT_FLOAT32, c->out_layout, c->batch, c->heads, c->q_len);
    if (c->backward || c->tangents)
        t[LSE_REST] = new_tensor(RAPT_FLOAT32, 3, t[LSE].host.shape, DENSE);
    t[MASK] = new_overlay(c, &c->mask, RAPT_BOOL, plain);
    t[BIAS] = new_overlay(c, &c->bias, c->bias.fp32 ? RAPT_FLOAT32 : c->dtype, plain);
    if (c->alibi) t[ALIBI] = NEW(RAPT_FLOAT32, DENSE, sequences, c->heads);
    if (c->sinks) t[SINKS] = NEW(c->dtype, MISALIGNED, c->heads);
    if (c->sequences) t[Q_OFFSETS] = NEW(integer, DENSE, sequences + 1);
    if (packs_keys(c)) t[K_OFFSETS] = NEW(integer, SLICED, sequences + 1);
    if (c->has_lengths) t[K_LENGTHS] = NEW(integer, DENSE, sequences);
    if (c->page_size) t[PAGES] = NEW(integer, DENSE, sequences, c->k_len / k_rows);
    if (c->tree_size)
        t[TREE_MASK] = NEW(RAPT_BOOL, c->mask.layout, sequences, c->tree_size, c->tree_size);
    if (c->listed_keys)
        t[INDICES] = NEW(integer, c->mask.layout, c->batch, c->seed % 2 ? c->kv_heads : 1, c->q_len,
                         c->listed_keys);
    if (c->block_rows) {
        int64_t blocks[] = {c->batch, c->heads, ceil_div(c->q_len, c->block_rows),
                            ceil_div(c->k_len, c->block_keys)};
        t[BLOCK_MASK] =
            new_broadcast(RAPT_BOOL, blocks, c->block_broadcast, plain ? DENSE : c->mask.layout);
    }
    for (int32_t i = K_SCALE; cache_dtype == RAPT_FLOAT8_E4M3 && i <= V_SCALE; i++)
        if ((c->seed + i) % 3)
            t[i] =
                NEW(RAPT_FLOAT32, MISALIGNED, (c->seed + i) % 3 == 1 ? sequences : 1, c->kv_heads);
}

static void allocate_gradients(const Case *c, bool plain, Tensor *t) {
    const int32_t wide = c->dtype == RAPT_FLOAT64 ? RAPT_FLOAT64 : RAPT_FLOAT32;
    const Layout in = plain ? DENSE : c->q_layout, out = plain ? DENSE : c->out_layout;
    t[D_OUT] = new_tensor(c->dtype, 4, t[OUT].host.shape, in);
    if (c->seed % 3 == 0) t[D_LSE] = new_tensor(RAPT_FLOAT32, 3, t[LSE].host.shape, in);
    for (int32_t i = Q; i <= V; i++) {
        const int64_t *of = t[i].host.shape,
                      shape[] = {of[BATCH], c->expand_heads ? c->heads : of[HEAD], of[ROW],
                                 of[COLUMN]};
        t[D_Q + i] = new_tensor(t[OUT].host.dtype, 4, shape, out);
    }
    if (c->d_bias && c->bias.pattern) t[D_BIAS] = new_tensor(wide, 4, t[BIAS].host.shape, out);
    if (c->sinks) t[D_SINKS] = new_tensor(wide, 1, t[SINKS].host.shape, out);
}

Call make_call(const Case *c, bool plain) {
    Call call = {.args = {.size = sizeof call.args,
                          .scale = c->scale,
                          .softcap = c->softcap,
                          .window_left = max_i32(c->left_span - 1, 0),
                          .window_right = max_i32(c->right_span - 1, 0),
                          .has_scale = c->has_scale,
                          .has_window_left = c->left_span > 0,
                          .has_window_right = c->right_span > 0,
                          .causal = (uint8_t)c->causal,
                          .precise = c->precise,
                          .batch_invariant = c->batch_invariant,
                          .dropout = c->dropout,
                          .seed = c->seed,
                          .block_rows = c->block_rows,
                          .block_keys = c->block_keys,
                          .threads = plain ? 1 : 3},
                 .deterministic = c->deterministic};
    if (c->cache_dtype == RAPT_FLOAT8_E4M3 && c->seed % 2)
        call.args.k_scale_value = 1.3, call.args.v_scale_value = 0.9;
    allocate_tensors(c, plain, call.tensors);
    if (c->backward) allocate_gradients(c, plain, call.tensors);
    for (int32_t i = 0; i < TENSORS; i++) {
        const Tensor *t = &call.tensors[i];
        if (is_result(i)) continue;
        EACH_ELEMENT (e, t)
            set_element(t, index_at(&t->view, e.at), value_of(c, i, e.at, plain));
    }
    return call;
}

static double tangent_value(const Case *c, int32_t tangent, const int32_t *at, bool plain) {
    const int32_t tensor = 2 * TENSORS + tangent;
    if (tangent == T_K || tangent == T_V) return cache_value(c, tensor, at, plain);
    if (tangent == T_BIAS && overlay_value(c, BIAS, at) == -INFINITY) return plain ? 0 : NAN;
    return normal(hash(c, tensor, at));
}

void make_tangents(const Case *c, const Call *call, bool plain, Tensor *tangents) {
    const rapt_attention_args a = args_on_host(call);
    const rapt_tensor *of[] = {&a.q, &a.k, &a.v, &a.bias, &a.sinks, &a.out, &a.lse};
    const Layout layouts[] = {c->k_layout, c->v_layout,   c->q_layout,  c->mask.layout,
                              MISALIGNED,  c->out_layout, c->out_layout};
    const uint32_t absent = c->seed % 3 == 1 ? mix(c->seed, 0) & ~(1U << T_OUT) : 0;
    for (int32_t i = 0; i < TANGENTS; i++) {
        Tensor *t = &tangents[i];
        *t = (Tensor){0};
        if (!of[i]->dtype || absent >> i & 1) continue;
        *t = new_tensor(of[i]->dtype, of[i]->rank, of[i]->shape, plain ? DENSE : layouts[i]);
        if (i >= T_OUT) continue;
        EACH_ELEMENT (e, t)
            set_element(t, index_at(&t->view, e.at), tangent_value(c, i, e.at, plain));
    }
}

static rapt_attention_args with_tensors(const Call *call, const rapt_tensor *t) {
    rapt_attention_args a = call->args;
    rapt_tensor *fields[] = {&a.q,         &a.k,         &a.v,          &a.out,       &a.lse,
                             &a.mask,      &a.bias,      &a.alibi,      &a.sinks,     &a.q_offsets,
                             &a.k_offsets, &a.k_lengths, &a.pages,      &a.tree_mask, &a.k_scale,
                             &a.v_scale,   &a.indices,   &a.block_mask, &a.lse_rest};
    for (int32_t i = 0; i <= LSE_REST; i++)
        *fields[i] = t[i];
    if (!a.v.dtype) a.v = a.k, a.v.shape[COLUMN] = a.out.shape[COLUMN];
    return a;
}

rapt_attention_args with_expanded_heads(rapt_attention_args args) {
    args.k.shape[HEAD] = args.v.shape[HEAD] = args.q.shape[HEAD];
    args.k.stride[HEAD] = args.v.stride[HEAD] = 0;
    return args;
}

rapt_attention_args args_on_host(const Call *call) {
    rapt_tensor tensors[TENSORS];
    for (int32_t i = 0; i < TENSORS; i++)
        tensors[i] = call->tensors[i].host;
    return with_tensors(call, tensors);
}

rapt_attention_args args_on_target(Call *call) {
    rapt_tensor tensors[TENSORS];
    for (int32_t i = 0; i < TENSORS; i++)
        tensors[i] = upload(&call->tensors[i]);
    rapt_attention_args args = with_tensors(call, tensors);
    args.device = target.device;
    args.backend = target.backend;
    return args;
}

rapt_gradient_args gradients_of(const Call *call, bool on_target) {
    rapt_gradient_args g = {sizeof g, call->deterministic};
    rapt_tensor *fields[] = {&g.d_out, &g.d_lse, &g.d_q, &g.d_k, &g.d_v, &g.d_bias, &g.d_sinks};
    for (int32_t i = D_OUT; i < TENSORS; i++)
        *fields[i - D_OUT] =
            on_target ? describe_on_target(&call->tensors[i]) : call->tensors[i].host;
    return g;
}

void free_call(Call *call) {
    for (int32_t i = 0; i < TENSORS; i++)
        free_tensor(&call->tensors[i]);
}

bool narrow_to_direct(Case *c) {
    const bool has_both = c->mask.pattern && c->bias.pattern,
               is_fp8 = c->cache_dtype == RAPT_FLOAT8_E4M3;
    const bool lacks = has_both || is_fp8 || c->softcap != 0 || c->alibi || c->precise ||
                       c->batch_invariant || c->sequences || c->has_lengths || c->page_size ||
                       c->tree_size || c->listed_keys || c->block_rows || c->latent;
    if (has_both) (c->seed % 2 ? &c->mask : &c->bias)->pattern = ABSENT;
    if (is_fp8) c->cache_dtype = 0;
    c->softcap = c->sequences = c->page_size = c->tree_size = c->listed_keys = c->block_rows =
        c->block_keys = 0;
    c->alibi = c->precise = c->batch_invariant = c->has_lengths = c->latent = c->tangents = false;
    return lacks;
}
