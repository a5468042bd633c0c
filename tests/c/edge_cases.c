/* Usage: edge_cases cpu|cuda BACKEND [PART OF A NAME]. Runs the cases that tend to go wrong,
 * on the CPU with each instruction set that it has. */
#include "case.h"
#include "core/device.h"
#include <stdio.h>

enum { FP8 = RAPT_FLOAT8_E4M3 };
enum { TOP_LEFT = RAPT_CAUSAL_TOP_LEFT, BOTTOM_RIGHT = RAPT_CAUSAL_BOTTOM_RIGHT };
enum { PER_KEY = 1 << ROW | 1 << HEAD, PER_QUERY = 1 << COLUMN, SCALAR = 15 };

/* name, batch, heads, kv_heads, q_len, k_len, width */
static const Case cases[] = {
    {"one token", 1, 1, 1, 1, 1, 64},
    {"several tiles", 1, 2, 2, 300, 400, 64},
    {"three consumers", 1, 3, 3, 384, 130, 64},
    {"long rows", 1, 1, 1, 130, 640, 128},
    {"many items", 3, 5, 5, 130, 130, 16, .causal = TOP_LEFT},
    {"token-major causal", 1, 2, 2, 260, 260, 64, .causal = TOP_LEFT, .q_layout = TOKEN_MAJOR,
     .k_layout = TOKEN_MAJOR, .v_layout = SLICED, .out_layout = TOKEN_MAJOR},
    {"misaligned", 2, 2, 1, 70, 90, 32, .q_layout = MISALIGNED, .k_layout = MISALIGNED,
     .v_layout = MISALIGNED, .out_layout = MISALIGNED},
    {"length innermost", 1, 2, 2, 70, 90, 32, .q_layout = TRANSPOSED, .k_layout = TRANSPOSED,
     .v_layout = TRANSPOSED, .out_layout = TRANSPOSED},
    {"negative strides", 1, 2, 2, 70, 90, 32, .k_layout = REVERSED, .out_layout = REVERSED},
    {"mask with rows of 43", 2, 2, 2, 70, 43, 32, .mask = {SCATTERED}},
    {"bias with rows of 43", 2, 2, 2, 70, 43, 32, .bias = {SCATTERED}},
    {"mask in blocks", 1, 2, 1, 420, 704, 16, .mask = {BLOCKS}},
    {"bias in blocks", 2, 2, 1, 260, 520, 16, .bias = {BLOCKS, 1 << BATCH}},
    {"bias at width 128", 2, 2, 1, 110, 136, 128, .bias = {SMOOTH, 1 << HEAD}},
    {"bias that is worth a copy", 2, 1, 1, 330, 403, 16, .bias = {SMOOTH, 1 << BATCH}},
    {"wide with a bias", 1, 1, 1, 130, 200, 256, .bias = {SMOOTH}},
    {"mask and bias", 1, 2, 2, 130, 200, 128, .mask = {SCATTERED}, .bias = {SMOOTH, .fp32 = true}},
    {"NaN behind a mask", 3, 2, 1, 70, 400, 32, .mask = {BLOCKS, PER_KEY}},
    {"NaN behind a bias", 3, 2, 1, 70, 400, 32, .bias = {SCATTERED, PER_KEY}},
    {"NaN behind a mask, one query", 3, 4, 2, 1, 400, 32, .mask = {SCATTERED, 1 << ROW}},
    {"NaN behind a mask's rows", 2, 4, 2, 140, 300, 32, .mask = {UNSEEN}},
    {"NaN behind a bias's rows", 2, 2, 1, 140, 304, 32, .bias = {UNSEEN, 1 << BATCH}},
    {"NaN behind a mask, a bias and causality", 1, 2, 1, 300, 330, 16, .causal = TOP_LEFT,
     .mask = {UNSEEN, 1 << HEAD}, .bias = {UNSEEN}},
    {"NaN behind a mask's rows, packed", 1, 2, 2, 200, 300, 16, .causal = TOP_LEFT,
     .mask = {UNSEEN}, .sequences = 3, .q_offsets = {0, 3, 90, 200},
     .k_offsets = {1, 70, 150, 290}},
    {"NaN behind a mask's rows, few queries", 2, 4, 2, 3, 300, 32, .mask = {UNSEEN},
     .bias = {UNSEEN}},
    {"NaN past the diagonal", 1, 2, 1, 70, 200, 32, .causal = TOP_LEFT},
    {"NaN and wild pages before a window", 2, 2, 1, 20, 400, 32, .causal = BOTTOM_RIGHT,
     .left_span = 50, .has_lengths = true, .k_lengths = {400, 211}, .page_size = 8},
    {"invariant window", 1, 2, 1, 1, 1024, 16, .left_span = 512, .batch_invariant = true},
    {"invariant decode", 3, 6, 2, 1, 300, 64, .batch_invariant = true, .sinks = true,
     .mask = {SCATTERED, PER_KEY}, .q_layout = TOKEN_MAJOR},
    {"invariant decode, 130 heads over 1", 1, 130, 1, 1, 70, 16, .batch_invariant = true},
    {"invariant mixed step", 1, 4, 2, 40, 160, 32, .batch_invariant = true, .causal = BOTTOM_RIGHT,
     .sequences = 4, .q_offsets = {1, 2, 35, 36, 39}, .has_lengths = true,
     .k_lengths = {150, 33, 160, 9}, .page_size = 16},
    {"rows that see nothing", 1, 4, 2, 70, 200, 32, .mask = {SCATTERED, PER_QUERY}},
    {"only a sink", 1, 4, 2, 70, 200, 32, .sinks = true, .bias = {SCATTERED, PER_QUERY}},
    {"scalar mask", 1, 1, 1, 70, 200, 32, .mask = {SMOOTH, SCALAR}, .bias = {SMOOTH, SCALAR}},
    {"no keys", 2, 2, 2, 70, 0, 32, .sinks = true, .mask = {SCATTERED}},
    {"no keys, one query", 2, 2, 2, 1, 0, 32},
    {"no queries", 2, 2, 2, 0, 5, 32},
    {"no batch", 0, 2, 2, 3, 5, 32},
    {"nothing at all", 0, 0, 0, 0, 0, 0},
    {"lowest bias", 1, 1, 1, 70, 300, 32, .has_scale = true, .scale = 0,
     .bias = {LOWEST, .fp32 = true}},
    {"lowest bias, split", 1, 1, 1, 2, 2000, 32, .has_scale = true, .scale = 0,
     .bias = {LOWEST, .fp32 = true}},
    {"scores far below zero", 1, 1, 1, 70, 300, 32, .has_scale = true, .scale = 1,
     .data = FAR_BELOW_ZERO},
    {"enormous scores", 1, 1, 1, 70, 300, 32, .has_scale = true, .scale = 3, .data = ENORMOUS},
    {"enormous scores, split", 1, 1, 1, 1, 2000, 32, .has_scale = true, .scale = 3,
     .data = ENORMOUS},
    {"rising scores", 1, 2, 2, 70, 700, 32, .has_scale = true, .scale = 0.25, .data = RISING},
    {"rising scores, long", 1, 2, 2, 70, 2500, 32, .has_scale = true, .scale = 0.25,
     .data = RISING},
    {"rising scores, precise", 1, 2, 2, 70, 700, 32, .has_scale = true, .scale = 0.25,
     .data = RISING, .precise = true, .fp32_out = true},
    {"NaN in q", 1, 1, 1, 70, 200, 32, .data = NAN_IN_QUERY},
    {"NaN in q, split", 1, 1, 1, 2, 2000, 32, .data = NAN_IN_QUERY},
    {"packed with a tail", 1, 1, 1, 946, 946, 16, .causal = TOP_LEFT, .sequences = 3,
     .q_offsets = {0, 144, 432, 944}, .k_offsets = {0, 144, 432, 944}},
    {"packed with an empty sequence", 1, 2, 2, 2, 8, 16, .sequences = 3, .q_offsets = {0, 1, 1, 2},
     .k_offsets = {0, 3, 3, 8}},
    {"packed under a mask", 1, 1, 1, 300, 500, 16, .mask = {BLOCKS}, .bias = {BLOCKS},
     .sequences = 2, .q_offsets = {3, 150, 300}, .k_offsets = {5, 190, 499}},
    {"2 by 5, top left", 1, 1, 1, 2, 5, 16, .causal = TOP_LEFT},
    {"2 by 5, bottom right", 1, 1, 1, 2, 5, 16, .causal = BOTTOM_RIGHT},
    {"more queries than keys", 1, 1, 1, 300, 100, 16, .causal = BOTTOM_RIGHT},
    {"left window", 1, 1, 1, 300, 300, 16, .causal = TOP_LEFT, .left_span = 4},
    {"own key alone", 1, 1, 1, 300, 300, 16, .left_span = 1, .right_span = 1},
    {"batch of 65,537", 65537, 1, 1, 2, 3, 8, .too_large_to_emulate = true},
    {"65,537 heads", 1, 65537, 65537, 2, 3, 8, .too_large_to_emulate = true},
    {"batch stride of 2^30", 5, 1, 1, 70, 32, 16, .dtype = RAPT_BFLOAT16, .k_layout = FAR_APART,
     .out_layout = FAR_APART},
    {"mask beyond 2^32", 5, 1, 1, 70, 32, 16, .mask = {SCATTERED, 0, FAR_APART}},
    {"28 heads over 4", 1, 28, 4, 3, 100, 16},
    {"64 heads over 4", 1, 64, 4, 1, 100, 16},
    {"expanded heads", 2, 4, 1, 70, 100, 16, .expand_heads = true},
    {"expanded heads, one query", 2, 16, 1, 1, 900, 128, .expand_heads = true},
    {"width 4", 2, 4, 4, 8, 8, 4},
    {"width 6", 1, 2, 2, 70, 90, 6},
    {"width 40", 1, 2, 2, 70, 90, 40},
    {"width 72", 1, 1, 1, 130, 200, 72},
    {"width 80", 1, 1, 1, 130, 200, 80},
    {"width 96", 1, 1, 1, 130, 200, 96},
    {"width 160", 1, 1, 1, 130, 200, 160},
    {"width 256", 1, 4, 4, 130, 200, 256},
    {"width 512", 1, 1, 1, 20, 70, 512},
    {"two column slices, packed", 1, 1, 1, 150, 120, 264, 300, .dtype = RAPT_BFLOAT16,
     .causal = BOTTOM_RIGHT, .sequences = 2, .q_offsets = {0, 9, 150}, .k_offsets = {2, 50, 120},
     .bias = {UNSEEN}},
    {"two column slices, split", 1, 1, 1, 70, 600, 16, 268, .dtype = RAPT_FLOAT16, .sinks = true},
    {"two column slices over pages of 1", 1, 1, 1, 70, 80, 32, 328, .dtype = RAPT_FLOAT16,
     .has_lengths = true, .k_lengths = {75}, .page_size = 1},
    {"one column slice of wide keys", 1, 1, 1, 70, 70, 320, 40, .dtype = RAPT_BFLOAT16,
     .mask = {UNSEEN}},
    {"widths 192 and 128", 1, 4, 4, 130, 200, 192, 128},
    {"scale 0", 1, 1, 1, 70, 70, 16, .causal = TOP_LEFT, .has_scale = true, .scale = 0},
    {"negative scale", 1, 1, 1, 70, 70, 16, .causal = TOP_LEFT, .has_scale = true, .scale = -0.3},
    {"softcap", 1, 1, 1, 70, 200, 64, .softcap = 3},
    {"large softcap", 1, 1, 1, 70, 200, 64, .softcap = 1e6},
    {"ALiBi", 2, 3, 3, 70, 200, 16, .causal = BOTTOM_RIGHT, .alibi = true},
    {"dropout", 2, 2, 1, 70, 200, 64, .dropout = 0.3},
    {"dropout of everything", 1, 1, 1, 2, 200, 64, .dropout = 1},
    {"precise", 1, 1, 1, 130, 200, 128, .precise = true, .fp32_out = true},
    {"width 1,000", 1, 1, 1, 20, 40, 1000, 600},
    {"width 0", 1, 1, 1, 70, 40, 0, 8},
    {"widths 0 and 0", 1, 2, 1, 70, 40, 0},
    {"fp32 output", 1, 2, 2, 70, 90, 64, .fp32_out = true},
    {"fp32 over a 16-bit cache", 1, 4, 2, 2, 700, 64, .dtype = RAPT_FLOAT32,
     .cache_dtype = RAPT_FLOAT16},
    {"fp64", 1, 2, 1, 9, 40, 5, .dtype = RAPT_FLOAT64},
    {"NaN in the slack", 2, 2, 2, 1, 3, 16, .has_lengths = true, .k_lengths = {1, 3}},
    {"NaN in a page", 1, 2, 2, 1, 16, 16, .has_lengths = true, .k_lengths = {13}, .page_size = 4},
    {"ragged decode", 5, 8, 2, 1, 1600, 64, .has_lengths = true, .k_lengths = {1600, 0, 70, 1, 900},
     .page_size = 16, .k_layout = TOKEN_MAJOR, .v_layout = TOKEN_MAJOR},
    {"cache of width 59", 2, 4, 2, 2, 160, 59, .has_lengths = true, .k_lengths = {150, 7},
     .page_size = 16},
    {"cache of width 36 at stride 64", 2, 2, 1, 70, 160, 36, .has_lengths = true,
     .k_lengths = {150, 7}, .k_layout = SLICED, .v_layout = SLICED},
    {"misaligned cache", 2, 2, 1, 70, 160, 32, .has_lengths = true, .k_lengths = {150, 7},
     .page_size = 16, .k_layout = MISALIGNED, .v_layout = TRANSPOSED},
    {"fp32 over 16-bit pages", 2, 4, 2, 2, 160, 64, .dtype = RAPT_FLOAT32,
     .cache_dtype = RAPT_BFLOAT16, .has_lengths = true, .k_lengths = {150, 7}, .page_size = 16},
    {"speculative decode", 2, 7, 1, 5, 700, 128, .causal = BOTTOM_RIGHT, .left_span = 400,
     .softcap = 20, .alibi = true, .sinks = true, .has_lengths = true, .k_lengths = {700, 3}},
    {"chunked prefill", 1, 2, 1, 200, 480, 64, .causal = BOTTOM_RIGHT, .sequences = 2,
     .q_offsets = {0, 150, 200}, .has_lengths = true, .k_lengths = {470, 61}, .page_size = 48},
    {"prefill over pages of 1", 2, 2, 1, 70, 200, 72, .v_width = 40, .causal = BOTTOM_RIGHT,
     .left_span = 90, .has_lengths = true, .k_lengths = {197, 61}, .page_size = 1,
     .k_layout = TOKEN_MAJOR},
    {"prefill over pages of 3", 1, 1, 1, 130, 150, 64, .bias = {SMOOTH}, .mask = {UNSEEN},
     .page_size = 3},
    {"FP8 pages", 3, 8, 2, 1, 1600, 128, .cache_dtype = FP8, .has_lengths = true,
     .k_lengths = {1600, 0, 333}, .page_size = 16, .k_layout = TOKEN_MAJOR,
     .v_layout = TOKEN_MAJOR},
    {"FP8, split", 1, 4, 1, 2, 1500, 64, .cache_dtype = FP8, .sinks = true},
    {"FP8 with a bias", 1, 2, 2, 3, 200, 256, 128, .cache_dtype = FP8, .softcap = 5, .alibi = true,
     .mask = {UNSEEN}, .bias = {SMOOTH}},
    {"FP8, misaligned", 2, 2, 1, 4, 150, 48, .cache_dtype = FP8, .k_layout = MISALIGNED,
     .v_layout = TRANSPOSED},
    {"FP8 of width 40", 1, 2, 1, 70, 150, 40, .cache_dtype = FP8, .causal = BOTTOM_RIGHT},
    {"FP8 of width 320", 1, 2, 1, 3, 70, 320, .cache_dtype = FP8},
    {"FP8, precise", 1, 2, 1, 40, 150, 256, .cache_dtype = FP8, .precise = true, .fp32_out = true},
    {"FP8 with NaN in q", 1, 1, 1, 2, 200, 32, .cache_dtype = FP8, .data = NAN_IN_QUERY},
    {"FP8 with large queries", 1, 1, 1, 2, 300, 32, .cache_dtype = FP8, .data = ENORMOUS},
    {"FP8 mixed step", 1, 4, 1, 90, 320, 64, .cache_dtype = FP8, .causal = BOTTOM_RIGHT,
     .sequences = 3, .q_offsets = {0, 1, 87, 89}, .has_lengths = true, .k_lengths = {300, 200, 17},
     .page_size = 16},
    {"tree", 3, 4, 2, 7, 400, 64, .tree_size = 7, .has_lengths = true, .k_lengths = {400, 131, 3}},
    {"tree of 40, split", 1, 4, 1, 40, 1040, 32, .tree_size = 40, .causal = BOTTOM_RIGHT},
    {"tree under a mask", 1, 2, 1, 9, 100, 16, .tree_size = 9, .mask = {UNSEEN, 0, TRANSPOSED}},
    {"trees beside a prefill", 1, 4, 1, 100, 160, 16, .tree_size = 20, .causal = BOTTOM_RIGHT,
     .sequences = 4, .q_offsets = {0, 20, 21, 90, 99}, .has_lengths = true,
     .k_lengths = {150, 33, 160, 9}, .page_size = 16},
    {"tree over FP8", 1, 4, 1, 5, 260, 128, .cache_dtype = FP8, .tree_size = 5},
    {"latent", 2, 16, 1, 1, 256, 576, 512, .latent = true, .has_lengths = true,
     .k_lengths = {250, 7}, .page_size = 64},
    {"latent FP8 tree", 1, 8, 1, 3, 150, 576, 512, .latent = true, .cache_dtype = FP8,
     .tree_size = 3, .sinks = true},
    {"latent, top k", 1, 8, 1, 4, 160, 576, 512, .latent = true, .listed_keys = 70,
     .page_size = 16},
    {"latent, split three ways", 1, 20, 1, 2, 700, 320, 256, .latent = true, .sinks = true,
     .causal = BOTTOM_RIGHT, .left_span = 600},
    {"latent mixed step", 1, 8, 1, 40, 320, 576, 512, .dtype = RAPT_BFLOAT16, .latent = true,
     .causal = BOTTOM_RIGHT, .sequences = 4, .q_offsets = {1, 2, 35, 35, 38}, .has_lengths = true,
     .k_lengths = {300, 90, 5, 0}, .page_size = 1},
    {"latent, misaligned", 2, 3, 1, 2, 80, 300, 270, .latent = true, .has_lengths = true,
     .k_lengths = {70, 3}, .k_layout = MISALIGNED, .out_layout = TRANSPOSED},
    {"latent FP8, top k of 70 heads", 1, 70, 1, 2, 90, 512, .dtype = RAPT_BFLOAT16, .latent = true,
     .cache_dtype = FP8, .listed_keys = 140, .causal = BOTTOM_RIGHT},
    {"wide heads", 2, 4, 2, 2, 400, 512, .has_lengths = true, .k_lengths = {390, 20}},
    {"wide FP8 heads with a bias", 1, 2, 1, 3, 70, 576, 400, .cache_dtype = FP8, .bias = {UNSEEN}},
    {"top k of 40 heads over FP8, split", 1, 40, 1, 1, 160, 64, .cache_dtype = FP8,
     .listed_keys = 600, .page_size = 16, .softcap = 9, .dropout = 0.25},
    {"top k of a tree", 1, 2, 2, 5, 12, 16, .listed_keys = 9, .tree_size = 5, .sinks = true},
    {"top k", 2, 4, 2, 9, 300, 64, .listed_keys = 40, .causal = BOTTOM_RIGHT, .has_lengths = true,
     .k_lengths = {290, 0}},
    {"top k, packed, with a bias", 1, 2, 1, 12, 200, 32, .listed_keys = 150, .sequences = 2,
     .q_offsets = {1, 5, 11}, .k_offsets = {3, 90, 200}, .alibi = true,
     .mask = {SCATTERED, 0, TRANSPOSED}, .bias = {SMOOTH}},
    {"block mask", 1, 2, 1, 300, 500, 16, .block_rows = 128, .block_keys = 128},
    {"block mask of 64", 2, 2, 1, 200, 330, 16, .block_rows = 64, .block_keys = 64,
     .block_broadcast = 1 << HEAD, .causal = BOTTOM_RIGHT},
    {"block mask, packed, with a mask", 1, 1, 1, 200, 400, 16, .block_rows = 64, .block_keys = 192,
     .sequences = 2, .q_offsets = {3, 90, 200}, .k_offsets = {5, 170, 399},
     .mask = {UNSEEN, 0, TRANSPOSED}},
    {"block mask, one query", 2, 4, 2, 1, 640, 32, .block_rows = 64, .block_keys = 64,
     .has_lengths = true, .k_lengths = {600, 130}, .page_size = 16},
    {"last round split", 1, 4, 2, 100, 1800, 72, .sinks = true},
    {"last round split, with a bias", 1, 1, 1, 100, 2600, 16, .bias = {BLOCKS, PER_KEY}},
    {"last round split, under a mask", 1, 1, 1, 100, 2600, 16, .mask = {UNSEEN}},
    {"gradients split over heads", 1, 6, 1, 200, 40, 24, .v_width = 40, .dropout = 0.25},
    {"gradients relayed over heads", 1, 8, 2, 330, 270, 72, .causal = BOTTOM_RIGHT},
    {"gradients relayed under a bias", 1, 8, 2, 330, 272, 72, .dtype = RAPT_BFLOAT16,
     .bias = {SMOOTH}},
    {"gradients relayed, packed", 1, 3, 1, 700, 300, 72, .sequences = 2, .q_offsets = {0, 330, 690},
     .k_offsets = {3, 140, 300}},
    {"gradients split over queries", 1, 1, 1, 900, 50, 16, .causal = BOTTOM_RIGHT},
    {"gradients split over keys", 2, 1, 1, 20, 1500, 16, .mask = {BLOCKS}},
    {"keys shared by two consumers", 1, 1, 1, 130, 900, 16, .causal = BOTTOM_RIGHT},
    /* Each fills the emulator's three multiprocessors with one of the taller tiles. */
    {"tiles of 192 by 128", 1, 3, 3, 190, 500, 16},
    {"tiles of 256 by 64", 1, 3, 3, 250, 170, 16},
    {"tiles of 192 by 96", 1, 3, 3, 190, 180, 72, .mask = {SCATTERED}},
    {"tiles of 192 by 80", 1, 3, 3, 190, 150, 128, .mask = {SCATTERED}},
    {"tiles of 192 by 96, width 88", 1, 3, 3, 190, 180, 88},
    {"tiles of 128, width 96", 1, 3, 1, 120, 250, 96},
    {"tiles of 128, width 128", 1, 3, 1, 120, 250, 128},
    {"streamed queries", 2, 4, 2, 260, 20, 128, .dtype = RAPT_BFLOAT16},
    {"precise, width 64", 1, 1, 1, 130, 200, 64, .precise = true},
};

static bool suits_decode(const Case *c) {
    return c->q_len <= 16 || c->q_len * c->heads <= 64 * c->kv_heads;
}

/* The emulator is slow on mma.sync, so there a case that is not asked for by name gets half the
 * dtypes on mma, and one if it is a prefill on decode. */
static bool has_turn(size_t number, int32_t dtype) {
    if (target.emulated && target.backend == RAPT_BACKEND_DECODE && !suits_decode(&cases[number]))
        return number % 3 == (size_t)dtype % 3;
    if (!target.emulated || target.backend != RAPT_BACKEND_MMA) return true;
    return dtype == RAPT_FLOAT32 ? number % 2 : (number / 2 + dtype) % 2;
}

/* A case that is not asked for by name has tangents in one dtype, or in at most one where they are
 * slow. */
static bool has_tangent_turn(size_t number, int32_t dtype) {
    if (target.backend == RAPT_BACKEND_DECODE) return false; /* it has none of its own */
    const bool slow =
        target.device == RAPT_CPU || (target.emulated && target.backend == RAPT_BACKEND_MMA);
    return (number + dtype) % (slow ? 5 : 3) == 0;
}

int main(int count, char **words) {
    if (count < 3) return 2;
    open_target(words[1], words[2]);
    Device best;
    if (target.backend == RAPT_BACKEND_CPU && !rapt_open_device(RAPT_CPU, 0, &best))
        target.lower_sets = best.architecture;
    int32_t served = 0;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        if (count > 3 && !strstr(cases[i].name, words[3])) continue;
        if (cases[i].too_large_to_emulate && target.emulated) {
            printf("skipped %s: it would take the emulator minutes\n", cases[i].name);
            continue;
        }
        for (int32_t dtype = RAPT_FLOAT16; dtype <= RAPT_FLOAT64; dtype++) {
            Case c = cases[i];
            if (c.dtype ? c.dtype != dtype : dtype == RAPT_FLOAT64) continue;
            if (c.cache_dtype == FP8 && dtype == RAPT_FLOAT32) continue;
            if (!c.dtype && count == 3 && !has_turn(i, dtype)) continue;
            if (target.is_direct && narrow_to_direct(&c)) continue;
            c.dtype = dtype;
            c.seed = (uint32_t)i;
            c.backward = !c.page_size && !c.tree_size && !c.listed_keys && !c.latent &&
                         c.cache_dtype != FP8 && (c.data == NORMAL || c.data == RISING);
            c.backward &= target.backend != RAPT_BACKEND_HOPPER || dtype != RAPT_FLOAT32;
            c.backward &= target.backend != RAPT_BACKEND_DECODE ||
                          suits_decode(&c); /* it has none of its own */
            c.tangents =
                c.backward && !target.is_direct && (count > 3 || has_tangent_turn(i, dtype));
            c.deterministic = (i + dtype) % 2;
            c.d_bias =
                target.backend != RAPT_BACKEND_HOPPER || !c.deterministic || !c.bias.broadcast;
            const char *kernel = check_case(&c);
            printf("%s, dtype %d: %s\n", c.name, dtype, kernel ? kernel : rapt_last_error());
            served += kernel != NULL;
        }
    }
    printf("%d calls served, %d failures\n", served, failure_count);
    return failure_count || !served;
}
