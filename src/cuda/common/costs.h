/* What the families estimate their times from, in microseconds. tools/fit_costs.c fits them. */
#pragma once

#include "core/plan.h"

/* For a kernel whose blocks run steps. A block alone on a multiprocessor is bound by latency. */
typedef struct BlockCosts {
    double start;
    double step, product, score,
        load;           /* a step, and each of its multiply-adds, scores and loaded elements */
    double score_mod;   /* more for each score, in a kernel that has them */
    double tile, value; /* a work tile, and each element that it stores */
    double masking;     /* more for each score of a work tile's first step, where keys are hidden */
    double latency, lone; /* a lone step takes latency + lone * its time */
    double byte;          /* of the call's tensors */
    double overlap;       /* how much the shorter of two limits adds to the longer */
    double tail;          /* the same for makespan's two */
    double bias;          /* more for each score, in a call that has one */
} BlockCosts;

/* For the Hopper forward kernel, whose step is bound by one of four things. */
typedef struct PipelineCosts {
    double start, product, load;
    double softmax, score, score_value;
    double latency, exposed_product; /* two consumers cannot hide all of each other's */
    double score_mods;               /* a factor on the step */
    double tile, row, value, masking, dead_step;
    double combine, partial;
    double byte, overlap, tail;
    double few_queries; /* a factor, where the time goes to reading keys */
    double sitting_out; /* the part of its share of a step that a consumer then saves */
    double mods_tile;   /* more for a work tile with score mods, whose code misses the cache */
} PipelineCosts;

/* Counts of what a direct kernel's warps do, or the time of each. Products, copies and stores count
 * blocks of 16 x 16 elements. */
typedef struct Effort {
    double starts, stages, products;
    double pieces, overlays; /* 16 x 16 scores; those with a mask or a bias */
    double joins;            /* partial sums that are added to another warp's, or to d_q */
    double copies, stores;
} Effort;

typedef struct DirectCosts {
    Effort shared, lone; /* of a multiprocessor's time, and of a warp's if it runs alone */
    double start, crowding, byte, overlap;
    double sums_start, sum_byte; /* for adding up SplitSums */
} DirectCosts;

typedef struct Costs {
    PipelineCosts hopper;
    BlockCosts decode[2], mma[2]; /* in 16 bits, and in fp32 */
    double combine, partial;      /* after decoding */
    double many_queries; /* for each column, as the decode kernel's tiles then read the same keys */
    double part_byte;    /* of a copy in bfloat16 parts */
    double
        decoded_overlay; /* for each key of a decode block, that it looks up in a mask or a bias */
    double preparing;    /* the launch that prepares a mask or a bias */
    double biased_score; /* more on Hopper */
    double bias_copy, bias_byte; /* likewise, if its rows end inside a vector */
    DirectCosts direct[2];
    BlockCosts mma_backward[2];
    DirectCosts direct_backward[2];
    BlockCosts hopper_backward[3];               /* for each Pass, from PASS_DQ */
    double dq_accum_byte, spilled_dq_accum_byte; /* the second past half of the L2 cache */
    double split_start, split_byte;              /* for adding the splits' sums */
    double backward_preparing;
    double relay;    /* for legs, the last of which start late */
    double crowding; /* of two passes that run side by side, for each round of their work tiles */
} Costs;

extern const Costs rapt_hopper_costs;

/* Only the device knows the lengths, so costs are those of `*count` sequences like this one. */
Sequence rapt_typical_sequence(const Problem *problem, int32_t *count);

/* The work tiles, and the key tiles that they visit: the busiest, and on average. */
typedef struct Load {
    double tiles, most, mean;
} Load;

Load rapt_estimate_load(const Problem *problem, int32_t tile_rows, int32_t tile_keys);

/* Those of Q, of the output and of the keys that some query sees. */
double rapt_estimate_bytes(const Problem *problem);

/* A factor for kernels that cannot split a few queries' keys by their real, uneven lengths. */
static inline double raggedness(const Problem *p) {
    return is_ragged(p) &&
                   p->q_len <=
                       (int64_t)MOST_SHORT_QUERIES * (p->q_offsets.dtype ? p->sequences : 1) &&
                   !p->last_skipped
               ? 2
               : 1;
}

/* For a kernel with a block for each tile that packed sequences could need. */
static inline double spare_blocks_time(const Problem *p, int64_t blocks, double used) {
    return p->q_offsets.dtype ? 0.02 * fmax((double)blocks - used, 0) : 0;
}

static inline int32_t greatest_common_divisor(int32_t a, int32_t b) {
    while (b) {
        const int32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static inline bool has_overlay(const Problem *p) { return p->mask.dtype || p->bias.dtype; }

static inline bool hides_keys(const Problem *p) {
    return p->features & (FEATURE_BOUNDS | FEATURE_MASK);
}

static inline double overlapped(double a, double b, double overlap) {
    return fmax(a, b) + overlap * fmin(a, b);
}

/* When the last of a load's tiles ends. Even ones go in whole rounds. */
static inline double makespan(Load load, double step, double tile, double tail,
                              int32_t processors) {
    const double rounds = load.tiles / processors, mean = load.mean * step + tile;
    return load.mean == load.most ? ceil(rounds) * mean
                                  : overlapped(rounds * mean, load.most * step + tile, tail);
}

double rapt_estimate_time(const BlockCosts *costs, const Request *request, const Variant *variant,
                          Load load);
