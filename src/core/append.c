/* The entry point that writes new tokens into a cache. */
#include "core/validate.h"

enum { TENSORS = 16 };

/* Lists the call's tensors. One that is rightly absent is cleared. */
static rapt_status check_tensors(rapt_cache_args *a, Argument *arguments) {
    const bool has_slots = is_given(&a->slots);
    const bool rotates = is_given(&a->cos) || is_given(&a->sin);
    const bool has_queries = is_given(&a->q) || is_given(&a->q_out);
    const struct {
        const char *name;
        rapt_tensor *tensor;
        uint32_t dtypes;
        int32_t rank;
        bool needed, written;
    } all[TENSORS] = {{"k", &a->k, FLOAT_DTYPES, 4, true},
                      {"v", &a->v, FLOAT_DTYPES, 4, true},
                      {"k_cache", &a->k_cache, CACHE_DTYPES, 4, true, .written = true},
                      {"v_cache", &a->v_cache, CACHE_DTYPES, 4, true, .written = true},
                      {"k_lengths", &a->k_lengths, INTEGER_DTYPES, 1, !has_slots},
                      {"pages", &a->pages, INTEGER_DTYPES, 2},
                      {"offsets", &a->offsets, INTEGER_DTYPES, 1},
                      {"new_lengths", &a->new_lengths, INTEGER_DTYPES, 1, .written = true},
                      {"cos", &a->cos, FLOAT_DTYPES, 2, rotates},
                      {"sin", &a->sin, FLOAT_DTYPES, 2, rotates},
                      {"q", &a->q, FLOAT_DTYPES, 4, has_queries},
                      {"q_out", &a->q_out, FLOAT_DTYPES, 4, has_queries, .written = true},
                      {"positions", &a->positions, INTEGER_DTYPES, ANY_RANK},
                      {"slots", &a->slots, INTEGER_DTYPES, ANY_RANK},
                      {"k_scale", &a->k_scale, DTYPE_BIT(RAPT_FLOAT32), ANY_RANK},
                      {"v_scale", &a->v_scale, DTYPE_BIT(RAPT_FLOAT32), ANY_RANK}};
    if (has_slots && (is_given(&a->k_lengths) || is_given(&a->pages) || is_given(&a->new_lengths)))
        return INVALID("slots is given with k_lengths, pages or new_lengths; expected it alone");
    if (is_given(&a->positions) && !rotates)
        return INVALID("positions is given; expected cos and sin too");
    if (has_slots && rotates && !is_given(&a->positions))
        return INVALID("slots and cos are given; expected positions too");
    for (int32_t i = 0; i < TENSORS; i++) {
        arguments[i] = (Argument){all[i].name, all[i].tensor, all[i].written};
        if (all[i].needed || is_given(all[i].tensor))
            TRY(rapt_check_tensor(all[i].name, all[i].tensor, all[i].dtypes, all[i].rank));
        else
            *all[i].tensor = (rapt_tensor){0};
    }
    return RAPT_OK;
}

static rapt_status check_shapes(const rapt_cache_args *a, int64_t sequences) {
    const int64_t *k = a->k.shape, *cache = a->k_cache.shape, v_width = a->v.shape[COLUMN];
    const int64_t entries = a->pages.dtype || a->slots.dtype ? cache[BATCH] : sequences;
    const char *cache_meaning = "(sequences or pages, k's heads, capacity or page size, width)";
    if (a->offsets.dtype && (sequences < 0 || k[BATCH] != 1))
        return INVALID("offsets has %ld entries and k has batch %ld; expected some, and 1",
                       sequences + 1, k[BATCH]);
    if (k[COLUMN] > MAX_WIDTH || v_width > MAX_WIDTH || k[HEAD] + a->q.shape[HEAD] > INT32_MAX / 2)
        return INVALID("k has %ld heads of width %ld; expected fewer than 2^30, of at most %d",
                       k[HEAD], max_i64(k[COLUMN], v_width), MAX_WIDTH);
    if (!k[HEAD]) return INVALID("k has 0 heads; expected at least 1");
    TRY(rapt_check_shape("v", &a->v, (int64_t[]){k[BATCH], k[HEAD], k[ROW], v_width},
                         "(k's batch, heads and tokens, width)"));
    TRY(rapt_check_shape("k_cache", &a->k_cache,
                         (int64_t[]){entries, k[HEAD], cache[ROW], k[COLUMN]}, cache_meaning));
    TRY(rapt_check_shape("v_cache", &a->v_cache, (int64_t[]){entries, k[HEAD], cache[ROW], v_width},
                         cache_meaning));
    TRY(rapt_check_shape("k_lengths", &a->k_lengths, &sequences, "(sequences)"));
    TRY(rapt_check_shape("new_lengths", &a->new_lengths, &sequences, "(sequences)"));
    TRY(rapt_check_shape("pages", &a->pages, (int64_t[]){sequences, a->pages.shape[1]},
                         "(sequences, pages of each)"));
    const int64_t tokens[] = {k[BATCH], k[ROW]};
    TRY(rapt_check_broadcast("positions", &a->positions, 2, tokens, "(k's batch, k's tokens)"));
    if (a->slots.rank == 1 && k[BATCH] == 1)
        TRY(rapt_check_shape("slots", &a->slots, tokens + 1, "(k's tokens)"));
    else if (a->slots.dtype && a->slots.rank != 2)
        return INVALID("slots has rank %d; expected 2, or 1 with a batch of 1", a->slots.rank);
    else
        TRY(rapt_check_shape("slots", &a->slots, tokens, "(k's batch, k's tokens)"));
    TRY(rapt_check_shape("sin", &a->sin, a->cos.shape, "that of cos"));
    if (2 * a->cos.shape[1] > k[COLUMN])
        return INVALID("cos has %ld columns; expected at most half of k's width, %ld",
                       a->cos.shape[1], k[COLUMN]);
    if (a->pages.dtype && (!cache[ROW] || a->pages.shape[1] * cache[ROW] > INT32_MAX))
        return INVALID("pages lists %ld pages of %ld keys a sequence; expected 1 to 2^31 - 1 keys",
                       a->pages.shape[1], cache[ROW]);
    const int64_t q[] = {k[BATCH], a->q.shape[HEAD], k[ROW], k[COLUMN]};
    TRY(rapt_check_shape("q", &a->q, q, "(k's batch, heads, k's tokens, k's width)"));
    return rapt_check_shape("q_out", &a->q_out, q, "that of q");
}

static Append make_append(const rapt_cache_args *a, int32_t sequences) {
    const int32_t k_rows = (int32_t)a->k_cache.shape[ROW];
    const Problem cache = {.q = rapt_view_of(&a->q, 4),
                           .k = rapt_view_of(&a->k_cache, 4),
                           .v = rapt_view_of(&a->v_cache, 4),
                           .out = rapt_view_of(&a->q_out, 4),
                           .q_offsets = rapt_view_of(&a->offsets, 1),
                           .k_lengths = rapt_view_of(&a->k_lengths, 1),
                           .pages = rapt_view_of(&a->pages, 2),
                           .batch = (int32_t)a->k.shape[BATCH],
                           .heads = (int32_t)a->q.shape[HEAD],
                           .kv_heads = (int32_t)a->k.shape[HEAD],
                           .q_len = (int32_t)a->k.shape[ROW],
                           .k_len = k_rows * (a->pages.dtype ? (int32_t)a->pages.shape[1] : 1),
                           .qk_width = (int32_t)a->k.shape[COLUMN],
                           .v_width = (int32_t)a->v.shape[COLUMN],
                           .sequences = sequences,
                           .k_batch = (int32_t)a->k_cache.shape[BATCH],
                           .k_rows = k_rows};
    return (Append){cache,
                    rapt_view_of(&a->k, 4),
                    rapt_view_of(&a->v, 4),
                    rapt_view_of(&a->cos, 2),
                    rapt_view_of(&a->sin, 2),
                    rapt_view_of(&a->new_lengths, 1),
                    rapt_view_of(&a->positions, 2),
                    rapt_view_of(&a->slots, 2),
                    (int32_t)a->cos.shape[0],
                    (int32_t)a->cos.shape[1],
                    a->interleaved};
}

static rapt_status check_room(const Problem *p, int32_t sequence) {
    const Sequence s = sequence_at(p, sequence);
    if ((int64_t)s.k_len + s.q_len <= p->k_len) return RAPT_OK;
    return INVALID(
        "k_lengths[%d] is %d, with %d new tokens; expected at most the capacity, %d, in all",
        sequence, s.k_len, s.q_len, p->k_len);
}

static rapt_status check_token(const Append *a, Token t) {
    const Problem *p = &a->cache;
    if (t.key == -1) return RAPT_OK;
    if (!a->slots.dtype)
        TRY(rapt_check_page(p, &t.sequence, (int32_t)t.key));
    else if (t.key < 0 || t.key >= (int64_t)p->k_batch * p->k_rows)
        return INVALID("slots holds %ld for token %d; expected -1 to %ld, the cache's last slot",
                       t.key, t.row, (int64_t)p->k_batch * p->k_rows - 1);
    if (has_position(a, &t)) return RAPT_OK;
    if (a->positions.dtype)
        return INVALID("positions holds %ld for token %d; expected 0 to %d, the last row of cos",
                       t.position, t.row, a->table_rows - 1);
    return INVALID("cos has %d positions; expected at least %ld, for sequence %d", a->table_rows,
                   (int64_t)t.sequence.k_len + t.sequence.q_len, t.sequence_index);
}

static rapt_status check_indices(const Append *a) {
    Problem unpaged = a->cache; /* only the pages that are written matter */
    unpaged.pages.dtype = 0;
    TRY(rapt_check_indices(&unpaged));
    for (int32_t i = 0; !a->slots.dtype && i < unpaged.sequences; i++)
        TRY(check_room(&unpaged, i));
    for (int32_t index = 0; index < unpaged.sequences; index++) {
        const Sequence s = sequence_at(&unpaged, index);
        for (int32_t i = 0; i < s.q_len; i++)
            TRY(check_token(a, token_of(a, s, index, s.q_batch, i)));
    }
    return RAPT_OK;
}

rapt_status rapt_cache_append(const rapt_cache_args *given) {
    rapt_cache_args a;
    TRY(rapt_read_struct("args", given, &a, sizeof a, END_OF(rapt_cache_args, interleaved)));
    if (a.threads < 0) return INVALID("threads is %d; expected 0 or more", a.threads);
    Argument arguments[TENSORS];
    TRY(check_tensors(&a, arguments));
    const int64_t sequences = a.offsets.dtype ? a.offsets.shape[0] - 1 : a.k.shape[BATCH];
    TRY(check_shapes(&a, sequences));
    Task task = {TASK_APPEND, .append = make_append(&a, (int32_t)sequences)};
    Problem *p = &task.append.cache;
    TRY(rapt_read_cache_scale("k_scale", &a.k_scale, a.k_scale_value, p, p->k.dtype, &p->k_scale));
    TRY(rapt_read_cache_scale("v_scale", &a.v_scale, a.v_scale_value, p, p->v.dtype, &p->v_scale));
    task.rows = max_i64(token_numbers(p), sequences);

    Device device;
    TRY(rapt_open_device(a.device, a.device_index, &device));
    TRY(rapt_check_memory(&device, arguments, TENSORS));
    if (device.kind == RAPT_CPU) TRY(check_indices(&task.append));
    if (!device.platform->append || has_doubles(&task.append))
        return rapt_run_task(&device, a.stream, &task);
    if (a.threads) device.processors = a.threads;
    device.platform->append(&device, &(Resources){NULL, a.stream, a.parallel_for, a.pool},
                            &task.append);
    return RAPT_OK;
}
