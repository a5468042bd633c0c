/* A plan is a list of launches. It is a pure function of a Request, so running, sizing and
 * explaining agree.
 *
 * It holds no pointers to a caller's memory. Each pointer in it is an address: the number of a
 * buffer in the top byte, and an offset below. A run binds those to its own buffers. */
#pragma once

#include "core/arena.h"

typedef struct Request {
    Problem problem;
    Gradients gradients; /* all absent for a forward call */
    Device device;
    int32_t backend; /* forced, or RAPT_BACKEND_AUTO */
    bool has_workspace;
    bool runs_beside; /* the previous part or pass, with which it shares no workspace */
} Request;

typedef enum Mode { MODE_FORWARD, MODE_BACKWARD, MODE_TANGENT } Mode;

static inline Mode mode_of(const Request *r) {
    if (!r->gradients.d_out.dtype) return MODE_FORWARD;
    return r->gradients.are_tangents ? MODE_TANGENT : MODE_BACKWARD;
}

/* ---- Running ---- */

enum { NO_BUFFER, WORKSPACE_BUFFER, FIRST_TENSOR_BUFFER, BUFFERS = 31, BUFFER_SHIFT = 56 };

static inline char *address_in(int32_t buffer, uintptr_t offset) {
    return (char *)((uintptr_t)buffer << BUFFER_SHIFT | offset);
}

/* Kernels that the caller has compiled with a score function, to run in place of the built-in ones
 * of the same names. An image must stay at its address for as long as the process runs. */
enum { MOST_GENERATED_KERNELS = 3 };
typedef struct ScoreFunction {
    const void *arguments;
    const char *names[MOST_GENERATED_KERNELS], *images[MOST_GENERATED_KERNELS];
} ScoreFunction;

typedef struct Run {
    const Device *device;
    Resources resources;
    uint64_t seed;
    const ScoreFunction *score_function; /* or NULL */
    uintptr_t shifts[BUFFERS];           /* from each buffer's addresses to its memory */
} Run;

#define BIND(run, pointer) \
    ((pointer) =           \
         (void *)((uintptr_t)(pointer) + (run)->shifts[(uintptr_t)(pointer) >> BUFFER_SHIFT]))

void rapt_bind_problem(const Run *run, Problem *problem);
void rapt_bind_gradients(const Run *run, Gradients *gradients);

/* ---- What a family of kernels declares ---- */

typedef enum Pass { PASS_FORWARD, PASS_TANGENT, PASS_DQ, PASS_DKV, PASS_DQKV } Pass;

/* One compiled kernel. It is given only what its first four fields declare. */
typedef struct Variant {
    uint32_t dtypes, features; /* of q, as DTYPE_BITs; of the call */
    int32_t most_qk_width, most_v_width;
    const char *name;
    int32_t kernel;
    Pass pass;
    int32_t qk_width, v_width, rows, keys, key_warps; /* of its tiles */
    uint32_t needs; /* the features without which it is of no use */
} Variant;

typedef struct Launch Launch;
struct Launch {
    const char *name;
    /* Gets a copy of the parameters, which it binds. */
    rapt_status (*run)(void *params, const Launch *, const Run *);
    int32_t kernel, blocks, threads, shared_bytes; /* on the CPU, a block is a thread */
    const Variant *variant;                        /* NULL for a supporting kernel */
    const char *note;                              /* optional, for people */
    int32_t params_offset, params_bytes;
};

enum { MOST_LAUNCHES = 24, MOST_PARAMS_BYTES = 4096 };
enum { MOST_OFFERS = 72 /* of one variant */, MOST_CANDIDATES = 4 * MOST_OFFERS };

typedef struct Plan {
    int32_t backend, splits; /* of its longest part, like the next two */
    const char *kernel;
    double time;
    uint64_t workspace_bytes;
    Arena arena; /* of the part that is being laid out */
    int32_t parts, launch_count, params_bytes;
    Launch launches[MOST_LAUNCHES];
    char params[8 * MOST_PARAMS_BYTES];
} Plan;

enum { SPLITS_ON_DEVICE = 0 };

typedef struct Candidate {
    const struct Family *family;
    const Variant *variant;
    int32_t splits;   /* of the keys */
    double time;      /* in microseconds; INFINITY for a last resort */
    int32_t geometry; /* its number, where the variant takes its tile sizes as arguments */
} Candidate;

/* Its functions read no tensor's data, and are only given problems with at least one query row. */
typedef struct Family {
    int32_t backend;
    Mode mode;
    int32_t architecture;    /* the only one that it runs on, or 0 for all */
    const Variant *variants; /* from the narrowest, ended by one without a name */
    /* Optional. NULL, or a limit on size that the request exceeds, to follow "<backend>: ". */
    const char *(*refusal)(const Request *);
    /* Optional. Sets the splits and times of the ways to use a variant, and returns how many. The
     * first two come with their other fields set. None may depend on strides or alignment, or the
     * layout would change the bits. */
    int32_t (*offer)(const Request *, const Variant *, Candidate *);
    void (*lay_out)(const Request *, const Candidate *, Plan *);
    /* Optional, where a smaller problem may need more than this one's `unsplit_bytes`. */
    uint64_t (*workspace_bound)(const Request *, const Variant *, uint64_t unsplit_bytes);
    bool packs_heads; /* see may_pack_heads */
    /* It serves some of the calls of another family of its backend, which speaks for both. */
    bool is_auxiliary;
    /* Where it offers to, it takes a call whatever the costs, with decodes and prefills in one
     * launch. */
    bool is_shortcut;
} Family;

static inline bool runs_on(const Family *family, const Device *device) {
    return !family->architecture || family->architecture == device->architecture;
}

static inline bool serves(const Variant *variant, const Problem *p) {
    return variant->dtypes & DTYPE_BIT(p->q.dtype) && !(p->features & ~variant->features) &&
           !(variant->needs & ~p->features) && p->qk_width <= variant->most_qk_width &&
           p->v_width <= variant->most_v_width;
}

/* A packed call is cut in two parts: sequences of up to so many queries, and longer ones. */
enum { MOST_SHORT_QUERIES = 16, MOST_UNPARTITIONED_ROWS = 256 /* of a K/V head */ };

/* Trees count as short, so that only the decode family needs to know them. */
static inline int32_t most_short_queries(const Problem *p) {
    return p->batch_invariant ? 1 : max_i32(MOST_SHORT_QUERIES, p->tree_size);
}

/* A batch-invariant call decodes on the kernel that prefills, so that a token has the same bits in
 * both. The rows of a single query's tile can then be the heads that share its keys. */
static inline bool may_pack_heads(const Problem *p) {
    return p->batch_invariant && p->group > 1 && p->q.stride[HEAD] && !p->mask.stride[HEAD] &&
           !(p->features & (FEATURE_BIAS | FEATURE_ALIBI | FEATURE_DROPOUT | FEATURE_BLOCK_MASK |
                            FEATURE_OWN_SCORES));
}

static inline bool is_long_part(const Problem *p) { return p->last_skipped && !p->first_skipped; }

/* ---- Planning ---- */

void rapt_add_launch(Plan *plan, Launch launch, const void *params, size_t bytes);
void rapt_add_task(Plan *plan, const char *name, const Task *task);

void rapt_start_plan(Plan *plan);

/* Adds the cheapest launches that serve the request. */
rapt_status rapt_choose(Plan *plan, const Request *request);

/* The two halves of that, for one part. The first returns a count, up to MOST_CANDIDATES. */
int32_t rapt_find_candidates(const Request *request, Candidate *candidates);
void rapt_add_candidate(Plan *plan, const Request *request, const Candidate *candidate);

/* Covers the request, and all that are smaller in batch, sequences or lengths. */
uint64_t rapt_workspace_bound(const Request *request);

/* Appends why the family cannot serve the request, and returns false, or else returns true. */
bool rapt_explain_refusal(const Family *family, const Request *request, Text *text);
