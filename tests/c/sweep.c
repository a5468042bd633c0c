/* Usage: sweep cpu|cuda BACKEND FIRST_SEED COUNT [LONGEST]. Runs seeded random cases. */
#include "case.h"
#include <stdio.h>
#include <stdlib.h>

static uint32_t state;

static int32_t below(int32_t limit) { return (int32_t)((state = mix(state, 1)) % (uint32_t)limit); }
static bool one_in(int32_t n) { return below(n) == 0; }
static Layout any_layout(void) { return one_in(2) ? DENSE : (Layout)below(FAR_APART); }

/* Short, next to a multiple of 16, or anything. */
static int32_t any_length(int32_t longest) {
    if (one_in(3)) return 1 + below(16);
    return one_in(2) ? 16 * (1 + below(longest / 16)) + below(3) - 1 : 1 + below(longest);
}

static int32_t any_width(void) {
    static const int32_t common[] = {64, 128, 72, 96, 192, 256};
    if ((target.is_direct || target.backend == RAPT_BACKEND_HOPPER) && one_in(8))
        return 257 + below(256);
    return one_in(8) ? 1 + below(70) : one_in(2) ? common[below(6)] : 8 * (1 + below(20));
}

static Overlay any_overlay(void) {
    Overlay overlay = {ABSENT};
    if (!one_in(3)) return overlay;
    overlay.pattern = (Pattern)(SCATTERED + below(4));
    overlay.broadcast = below(one_in(4) ? 16 : 8);
    overlay.layout = any_layout();
    overlay.fp32 = one_in(3);
    return overlay;
}

static void cut_into_sequences(int32_t *offsets, int32_t sequences, int32_t length) {
    offsets[0] = one_in(4) ? below(length / 4 + 1) : 0;
    for (int32_t i = 1; i <= sequences; i++)
        offsets[i] = min_i32(offsets[i - 1] + below(2 * length / sequences + 2), length);
}

static void choose_sequences(Case *c) {
    if (one_in(5)) {
        c->page_size = one_in(2) ? 16 : 1 + below(70);
        c->k_len = (int32_t)round_up(c->k_len, c->page_size);
    }
    if (one_in(4)) {
        c->batch = 1;
        c->sequences = 1 + below(5);
        cut_into_sequences(c->q_offsets, c->sequences, c->q_len);
        cut_into_sequences(c->k_offsets, c->sequences, c->k_len);
    }
    c->has_lengths = one_in(3);
    for (int32_t i = 0; i < (c->sequences ? c->sequences : c->batch); i++) {
        const bool packed = c->sequences && !c->page_size;
        c->k_lengths[i] = below(1 + (packed ? c->k_offsets[i + 1] - c->k_offsets[i] : c->k_len));
    }
}

/* Mostly without what the latent kernel lacks. */
static void widen(Case *c) {
    c->width = one_in(2) ? 576 : 260 + 4 * below(80);
    c->v_width = min_i32(c->width, 512) - (one_in(3) ? below(200) : 0);
    c->latent = !one_in(4);
    if (one_in(4)) return;
    c->heads *= c->q_len <= 4 ? 1 + below(9) : 1;
    c->has_scale = c->alibi = c->precise = c->batch_invariant = false;
    c->softcap = c->dropout = 0;
    c->mask.pattern = c->bias.pattern = ABSENT;
}

static Case random_case(uint32_t seed, int32_t longest) {
    state = seed;
    Case c = {.seed = seed};
    c.dtype = one_in(6) ? RAPT_FLOAT32 : RAPT_FLOAT16 + below(2);
    c.batch = 1 + below(3);
    c.kv_heads = 1 + below(2);
    c.q_len = any_length(longest);
    c.heads = c.kv_heads * (1 + below(c.q_len <= 16 ? 9 : 2));
    c.k_len = any_length(c.q_len <= 16 ? 3 * longest : longest);
    c.width = any_width();
    c.v_width = one_in(4) ? any_width() : 0;
    c.causal = below(3);
    c.left_span = one_in(4) ? any_length(longest) : 0;
    c.right_span = one_in(6) ? any_length(longest) : 0;
    c.has_scale = one_in(5);
    c.scale = c.has_scale ? (below(8) - 2) * 0.02 : 0;
    c.softcap = one_in(6) ? 1 + below(30) : 0;
    c.alibi = one_in(6);
    c.sinks = one_in(5);
    c.fp32_out = one_in(6);
    c.expand_heads = c.kv_heads == 1 && one_in(3);
    c.precise = one_in(6);
    c.dropout = one_in(8) ? 0.25 : 0;
    c.mask = any_overlay();
    c.bias = any_overlay();
    c.q_layout = any_layout();
    c.k_layout = any_layout();
    c.v_layout = any_layout();
    c.out_layout = any_layout();
    choose_sequences(&c);
    if (seed % 5 == 4) {
        c.block_rows = 64 * (1 + below(3)), c.block_keys = 64 * (1 + below(3));
        c.block_broadcast = below(one_in(4) ? 16 : 4);
    }
    c.backward = !c.page_size && one_in(2);
    c.tangents = c.backward;
    c.batch_invariant = one_in(5);
    c.d_bias = one_in(2);
    c.deterministic = one_in(2);
    if (c.backward) return c;
    if (c.dtype != RAPT_FLOAT32 && one_in(3)) c.cache_dtype = RAPT_FLOAT8_E4M3;
    if (c.sequences ? one_in(2) : c.q_len <= 64 && one_in(3))
        c.tree_size = c.sequences ? 1 + below(64) : c.q_len;
    if (c.q_len <= 40 && one_in(4)) c.listed_keys = any_length(longest);
    if (c.q_len <= 40 && one_in(6)) widen(&c);
    return c;
}

int main(int count, char **words) {
    if (count < 5) return 2;
    open_target(words[1], words[2]);
    const uint32_t first = strtoul(words[3], NULL, 10), cases = strtoul(words[4], NULL, 10);
    const int32_t longest = count > 5 ? (int32_t)strtol(words[5], NULL, 10) : 320;
    int32_t served = 0;
    for (uint32_t seed = first; seed < first + cases; seed++) {
        char name[96];
        Case c = random_case(seed, longest);
        if (target.is_direct) narrow_to_direct(&c);
        snprintf(name, sizeof name, "seed %u (%d x %d/%d x %d x %d x %d)", seed, c.batch, c.heads,
                 c.kv_heads, c.q_len, c.k_len, c.width);
        c.name = name;
        const char *kernel = check_case(&c);
        printf("%s: %s\n", name, kernel ? kernel : rapt_last_error());
        served += kernel != NULL;
    }
    printf("%d calls served, %d failures\n", served, failure_count);
    return failure_count || !served;
}
