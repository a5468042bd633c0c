/* One attention call, described so that the same list runs on every device. */
#pragma once

#include "target.h"

typedef enum Pattern {
    ABSENT,
    SCATTERED, /* hides a third of the elements; as a bias, it is random elsewhere */
    BLOCKS,    /* large hidden, plain and scattered regions */
    SMOOTH,    /* a random bias that hides nothing */
    UNSEEN,    /* scattered, and hides some keys from all: alone, or with causality or the other
                  overlay */
    LOWEST,    /* a bias of -1e9 on even rows and the lowest float on odd ones */
} Pattern;

typedef enum Data {
    NORMAL,
    FAR_BELOW_ZERO, /* every score is below -50,000, and key 0 leads by 5,000 */
    ENORMOUS,       /* scores near 1e10 */
    RISING,         /* each key beats the one before it, or with an odd head the one after */
    NAN_IN_QUERY,
} Data;

typedef struct Overlay {
    Pattern pattern;
    int32_t broadcast; /* bit d: dimension d has extent 1 */
    Layout layout;
    bool fp32;
} Overlay;

enum { MAX_SEQUENCES = 8 };

typedef struct Case {
    const char *name;
    int32_t batch, heads, kv_heads, q_len, k_len, width;
    int32_t v_width;     /* 0: the same as width */
    int32_t dtype;       /* 0: each in turn */
    int32_t cache_dtype; /* 0: the same as dtype. FP8 gets scales of a kind that the seed picks */
    int32_t causal;
    int32_t left_span, right_span; /* the window's side plus 1; 0 for none */
    bool has_scale;
    double scale, softcap, dropout;
    bool precise, batch_invariant;
    bool alibi, sinks, fp32_out, expand_heads;
    Overlay mask, bias;
    Layout q_layout, k_layout, v_layout, out_layout;
    Data data;
    int32_t sequences; /* not 0: queries are packed, and keys too unless there are pages */
    int32_t q_offsets[MAX_SEQUENCES + 1], k_offsets[MAX_SEQUENCES + 1];
    bool has_lengths;
    int32_t k_lengths[MAX_SEQUENCES];
    int32_t page_size;   /* divides k_len */
    int32_t tree_size;   /* q_len, unless queries are packed; 0 for no tree_mask */
    int32_t listed_keys; /* of each query; 0 for no indices */
    int32_t block_rows, block_keys, block_broadcast; /* 0 for no block_mask; as an Overlay's */
    bool latent;                                     /* V is a view of K */
    bool backward, d_bias, deterministic;
    bool tangents;                            /* on hopper, only with `backward` */
    bool omits_workspace, asks_for_workspace; /* in the forward call */
    bool too_large_to_emulate;
    uint32_t seed;
} Case;

/* Takes away what the direct kernels lack. Returns whether there was any. */
bool narrow_to_direct(Case *c);

enum {
    Q,
    K,
    V,
    OUT,
    LSE,
    MASK,
    BIAS,
    ALIBI,
    SINKS,
    Q_OFFSETS,
    K_OFFSETS,
    K_LENGTHS,
    PAGES,
    TREE_MASK,
    K_SCALE,
    V_SCALE,
    INDICES,
    BLOCK_MASK,
    LSE_REST,
    D_OUT,
    D_LSE,
    D_Q,
    D_K,
    D_V,
    D_BIAS,
    D_SINKS,
    TENSORS
};

/* A call's tangents stand apart from its tensors. */
enum { T_Q, T_K, T_V, T_BIAS, T_SINKS, T_OUT, T_LSE, TANGENTS };

static inline bool is_result(int32_t tensor) {
    return tensor == OUT || tensor == LSE || tensor == LSE_REST || tensor >= D_Q;
}

typedef struct Call {
    Tensor tensors[TENSORS];
    rapt_attention_args args; /* all but its tensors */
    bool deterministic;
} Call;

/* A `plain` call has the same values, but dense layouts, and zeros where padding holds NaN. */
Call make_call(const Case *c, bool plain);
rapt_attention_args args_on_host(const Call *call);
rapt_attention_args args_on_target(Call *call);
/* Gives K and V a head for each of Q's, with a stride of 0. */
rapt_attention_args with_expanded_heads(rapt_attention_args args);
/* Follows args_on_host or args_on_target. */
rapt_gradient_args gradients_of(const Call *call, bool on_target);
void free_call(Call *call);

/* Fills TANGENTS tensors. A third of the seeds leave some out. */
void make_tangents(const Case *c, const Call *call, bool plain, Tensor *tangents);

uint32_t mix(uint32_t state, uint32_t x);

/* Runs either pass on the target. A test may replace it, to choose the plan itself. */
extern rapt_status (*run_pass)(rapt_attention_args args, const rapt_gradient_args *gradients);
rapt_status run_with_workspace(rapt_attention_args args, const rapt_gradient_args *gradients);

/* Likewise the tangent pass. */
extern rapt_status (*run_tangents)(rapt_attention_args args, const rapt_tangent_args *tangents);

void compare_bits(const Case *c, const char *what, const Tensor *a, const Tensor *b);

/* Leaves the tensor as a new one is. Fails if anything lay between its elements. */
void erase(const Case *c, const Tensor *t);

/* Checks the result against the reference, and its bits against the plain call's. Returns the
 * kernel's name, or NULL if the forced backend refuses the case, as its documented limits say. */
const char *check_case(const Case *c);

/* Of a dense tensor of doubles. */
static inline double *row_at(const Tensor *t, int32_t batch, int32_t head, int32_t row) {
    return (double *)t->view.data + view_index(&t->view, batch, head, row, 0);
}

static inline double dot(const double *a, const double *b, int32_t width) {
    double sum = 0;
    for (int32_t i = 0; i < width; i++)
        sum += a[i] * b[i];
    return sum;
}

/* Compares the call's d_q, d_k and d_v with those that follow from arguments in host memory. */
void compare_input_gradients(const Case *c, const Call *call, const rapt_attention_args *args,
                             const rapt_gradient_args *gradients, double unit);

/* Runs the tangent pass of two calls that have their results, and judges it as check_case does. */
void check_tangents(const Case *c, Call *call, Call *plain, const Call *oracle, double unit);
