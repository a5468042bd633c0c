/* Plans the decode backend's calls on Hopper where V is a view of K. */
#include "cuda/common/costs.h"
#include "cuda/common/variants.h"
#include "cuda/runtime/tensor_map.h"
#include "cuda/sm90/latent/params.h"
#include "cuda/support/combine.h"
#include "cuda/support/repack.h"
#include "cuda/support/tiling.h"

#define PASS_OF_hopper_latent PASS_FORWARD
#define SERVED(scores) (FEATURE_FP8_KV | FEATURE_TREE_MASK | FEATURE_INDICES)
#define MOST_WIDTHS(element, qk_width, v_width) qk_width, v_width
static const Variant variants[] = {
#include "cuda/sm90/latent/variants.h"
    {0}};

/* In microseconds, on an H100. */
static const struct {
    double start, step, e4m3_step, byte, combine;
} costs = {12, 1.7, 3.8, 3.3e-7, 6};

enum { MOST_TEAM_BLOCKS = 6, FEWEST_BOX_KEYS = 8 };

static const char *refusal(const Request *r) {
    const Problem *p = &r->problem;
    if (!p->shares_kv) return "V is not a view of keys wider than 256";
    if ((int64_t)p->q_len * p->group > INT32_MAX / 2) return "a K/V head has more than 2^30 rows";
    return rapt_size_refusal(r);
}

/* Of a typical call, whose sequences are all alike. */
typedef struct Teams {
    int32_t blocks; /* of each */
    bool streams;   /* one takes all the tiles of a K/V head */
    double units, steps;
    double step_time;
} Teams;

/* A larger team reads the cache less often, but may leave more blocks idle. */
static Teams choose_teams(const Request *r, const Variant *v) {
    const Problem *p = &r->problem;
    int32_t sequences;
    const Sequence s = rapt_typical_sequence(p, &sequences);
    const Range keys = keys_to_walk(p, &s, s.q_len / 2, s.q_len / 2);
    const int32_t tiles = count_row_tiles(p, s.q_len, v->rows), processors = r->device.processors;
    /* An uneven step is taken to hold single queries, for which larger teams would idle. */
    const bool is_uneven = p->q_offsets.dtype && p->q_len % sequences;
    const int32_t sharers = p->indices.dtype || is_uneven ? count_row_tiles(p, 1, v->rows) : tiles;
    const double step_bytes = (double)v->keys * p->qk_width * dtype_bytes(p->k.dtype);
    const double step = p->features & FEATURE_FP8_KV ? costs.e4m3_step : costs.step;
    Teams best = {1};
    double least = INFINITY;
    for (int32_t blocks = 1; blocks <= min_i32(min_i32(sharers, processors), MOST_TEAM_BLOCKS);
         blocks++) {
        const int32_t count = processors / blocks;
        const Teams teams = {blocks, blocks == tiles && !is_uneven,
                             (double)sequences * p->kv_heads * (double)ceil_div(tiles, blocks),
                             (double)max_i64(ceil_div(keys.end - keys.begin, v->keys), 1),
                             overlapped(step, count * step_bytes * costs.byte, 0.1)};
        const double time = teams.units * teams.step_time / count;
        if (time < least) least = time, best = teams;
    }
    return best;
}

static int32_t offer(const Request *r, const Variant *v, Candidate *offers) {
    const Problem *p = &r->problem;
    const Teams teams = choose_teams(r, v);
    /* Where one small tile holds all the rows, a cache is better widened in registers. */
    const int64_t rows =
        (int64_t)p->q_len * p->group / (p->q_offsets.dtype ? max_i32(p->sequences, 1) : 1);
    if (p->features & FEATURE_FP8_KV && rows <= WARP_ROWS) return 0;
    const int32_t count = r->device.processors / teams.blocks;
    const double extent = teams.steps + TILE_COST;
    offers[0].time = costs.start + ceil(teams.units / count) * extent * teams.step_time;
    if (count == 1 || most_keys_to_walk(p) <= LEAST_SHARE * v->keys) return 1;
    offers[1].splits = SPLITS_ON_DEVICE;
    offers[1].time = costs.start + costs.combine +
                     fmax(teams.units * extent / count, LEAST_SHARE + TILE_COST) * teams.step_time;
    if (is_ragged(p) && !p->indices.dtype)
        offers[0].time = 2 * fmax(offers[0].time, offers[1].time); /* it waits for the longest */
    return 2;
}

/* No more than could have work. It grows with the problem, and so bounds the workspace. */
static int32_t most_blocks(const Request *r, const Variant *v, bool splits) {
    const Problem *p = &r->problem;
    const double tiles = (double)p->batch * count_row_tiles(p, p->q_len, v->rows) +
                         (p->q_offsets.dtype ? p->sequences + 2.0 : 0);
    const int64_t shares = ceil_div(most_keys_to_walk(p), (int64_t)LEAST_SHARE * v->keys);
    return (int32_t)fmin(tiles * p->kv_heads * (splits ? (double)shares : 1), r->device.processors);
}

static int32_t slot_rows(const Problem *p, const Variant *v) {
    return (int32_t)min_i64((p->indices.dtype ? 1L : p->q_len) * p->group, v->rows);
}

static rapt_status attend(void *argument, const Launch *launch, const Run *run) {
    LatentParams *params = argument;
    Problem *p = &params->decode.problem;
    rapt_bind_problem(run, p);
    rapt_bind_partials(run, &params->decode.partials);
    if (params->box_keys)
        TRY(rapt_encode_tensor_map(&params->k_map, &p->k,
                                   (int32_t[]){p->k_batch, p->kv_heads, p->k_rows, p->qk_width},
                                   params->box_keys, false));
    return launch_bound(launch, run, params);
}

static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    const Problem *p = &r->problem;
    const Variant *v = chosen->variant;
    if (refusal(r)) return; /* it is only asked for a bound */
    const Teams teams = choose_teams(r, v);
    const bool splits = chosen->splits == SPLITS_ON_DEVICE;
    const int32_t blocks = most_blocks(r, v, splits) / teams.blocks * teams.blocks,
                  slots = splits ? 2 * (blocks - teams.blocks) : 0;
    LatentParams params = {{*p, scaling_of(p, false), slot_rows(p, v),
                            .out_takes_quads = takes_four_elements(&p->out, p->v_width)},
                           divisor_of(teams.blocks),
                           divisor_of(blocks / teams.blocks),
                           divisor_of(p->group),
                           (int32_t)ceil_div(p->sequences + 2L, LATENT_THREADS) * WARP,
                           .streams = teams.streams};
    DecodeParams *decode = &params.decode;
    decode->problem.q = rapt_make_readable(plan, r, INPUT_Q, WHOLE_VECTORS);
    if (p->features & (FEATURE_CACHE | FEATURE_FP8_KV))
        decode->gathers_cache = !rapt_is_addressable(&p->k, p->k_rows, p->qk_width) ||
                                p->qk_width * dtype_bytes(p->k.dtype) % sizeof(Vector);
    else
        decode->problem.k = rapt_make_readable(plan, r, INPUT_K, WHOLE_VECTORS);
    const int32_t box_keys = p->pages.dtype ? greatest_common_divisor(v->keys, p->k_rows) : v->keys;
    if (!decode->gathers_cache && box_keys >= FEWEST_BOX_KEYS &&
        !(p->features & (FEATURE_FP8_KV | FEATURE_INDICES | FEATURE_NO_KEYS)))
        params.box_keys = box_keys;
    if (slots)
        decode->partials =
            rapt_take_partials(&plan->arena, slots, decode->tile_rows, p->v_width, true);
    rapt_add_launch(plan, launch_of(v, attend, blocks, LATENT_THREADS, HOPPER_SHARED_BYTES),
                    &params, sizeof params);
    if (slots) rapt_add_combine(plan, decode, slots);
}

static uint64_t workspace_bound(const Request *r, const Variant *v, uint64_t unsplit_bytes) {
    const Problem *p = &r->problem;
    if (refusal(r)) return 0;
    Arena arena = {NULL, unsplit_bytes};
    rapt_take_partials(&arena, 2L * most_blocks(r, v, true), slot_rows(p, v), p->v_width, true);
    return arena.used;
}

const Family rapt_sm90_latent = {RAPT_BACKEND_DECODE,
                                 false,
                                 90,
                                 variants,
                                 refusal,
                                 offer,
                                 lay_out,
                                 workspace_bound,
                                 .is_auxiliary = true,
                                 .is_shortcut = true};
