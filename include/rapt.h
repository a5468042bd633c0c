/* rapt: exact scaled dot-product attention on CPUs and NVIDIA GPUs.
 *
 *     S = scale * Q K^T;  S = softcap * tanh(S / softcap);  S += bias + ALiBi;  hide masked keys
 *     O = softmax(S, with an optional sink logit in the denominator) V
 *
 * Every function may be called from any thread. None prints or exits. A function that fails
 * returns a status, leaves a sentence for rapt_last_error() and has written nothing.
 *
 * Structs that start with `size` grow at their end: zero them, then set `size` to their sizeof.
 * Zero means "off" in every field. A program built with this header works with later libraries,
 * and with earlier ones as long as the fields that they do not know are zero. */
#ifndef RAPT_H
#define RAPT_H

#include <stddef.h>
#include <stdint.h>

#define RAPT_VERSION_MAJOR 0
#define RAPT_VERSION_MINOR 1
#define RAPT_VERSION_PATCH 0
#define RAPT_VERSION (RAPT_VERSION_MAJOR * 10000 + RAPT_VERSION_MINOR * 100 + RAPT_VERSION_PATCH)

#define RAPT_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum rapt_status {
    RAPT_OK = 0,
    RAPT_INVALID_ARGUMENT = 1, /* the call has no meaning, or exceeds a limit */
    RAPT_UNSUPPORTED = 2,      /* the call is valid, but the forced backend cannot serve it */
    RAPT_NO_DEVICE = 3,        /* no such GPU, no usable driver, or a build without GPU kernels */
    RAPT_OUT_OF_MEMORY = 4,
    RAPT_DEVICE_ERROR = 5 /* the driver failed; the outputs may be partly written */
} rapt_status;

typedef enum rapt_dtype {
    RAPT_FLOAT16 = 1,
    RAPT_BFLOAT16 = 2,
    RAPT_FLOAT32 = 3,
    RAPT_FLOAT64 = 4,
    RAPT_BOOL = 5, /* one byte; any non-zero value is true */
    RAPT_INT32 = 6,
    RAPT_INT64 = 7,
    RAPT_FLOAT8_E4M3 = 8 /* for K/V caches alone; at most 448, with NaN but no infinity */
} rapt_dtype;

typedef enum rapt_device { RAPT_CPU = 0, RAPT_CUDA = 1 } rapt_device;

typedef enum rapt_backend {
    RAPT_BACKEND_AUTO = 0,
    RAPT_BACKEND_REFERENCE = 1, /* any valid call on either device: plain loops in double */
    RAPT_BACKEND_CPU = 2,       /* fp32, fp16 and bf16 on the CPU */
    RAPT_BACKEND_HOPPER = 3,    /* fp16, bf16 and some fp32 calls on sm_90 */
    RAPT_BACKEND_DECODE = 4,    /* few queries over many keys, on sm_80 and later */
    RAPT_BACKEND_MMA = 5        /* fp32, fp16 and bf16 on sm_80 and later */
} rapt_backend;

/* Where query i of Lq stands among Lk keys: at key i, or at key i + Lk - Lq. */
typedef enum rapt_causal {
    RAPT_CAUSAL_OFF = 0,
    RAPT_CAUSAL_TOP_LEFT = 1,    /* PyTorch's convention */
    RAPT_CAUSAL_BOTTOM_RIGHT = 2 /* flash-attn's convention */
} rapt_causal;

/* Element (i, j, ...) lies at data[i * stride[0] + j * stride[1] + ...]. Strides count elements,
 * are taken literally, and may be zero or negative. Extents are below 2^31. An optional tensor
 * is absent when it is all zero. This struct never changes. */
typedef struct rapt_tensor {
    void *data;
    int32_t dtype; /* a rapt_dtype */
    int32_t rank;  /* 0 to 4 */
    int64_t shape[4];
    int64_t stride[4];
} rapt_tensor;

/* A caller's thread pool. It calls task(argument, i) once for each i in [0, count), on any threads
 * and in any order, and returns when all have finished. Tasks never wait for each other. */
typedef void (*rapt_task)(void *argument, int32_t index);
typedef void (*rapt_parallel_for)(void *pool, int32_t count, rapt_task task, void *argument);

typedef struct rapt_attention_args {
    uint32_t size;
    int32_t device;       /* a rapt_device; every tensor and the workspace live there */
    int32_t device_index; /* the CUDA device's ordinal */
    int32_t backend;      /* a rapt_backend */
    void *stream;         /* a CUstream or cudaStream_t */
    void *workspace;      /* scratch of any alignment and content, for one call at a time */
    uint64_t workspace_bytes;

    /* The dimensions always mean (batch, heads, length, width); strides give the memory order.
     * Hkv divides H, and consecutive query heads share a K/V head. Widths are at most 1,024. */
    rapt_tensor q;   /* (B, H, Lq, Dqk), of any float dtype */
    rapt_tensor k;   /* (B, Hkv, Lk, Dqk), of q's dtype; 16 bits also serve fp32, and FP8 16 bits */
    rapt_tensor v;   /* (B, Hkv, Lk, Dv), of k's dtype */
    rapt_tensor out; /* (B, H, Lq, Dv), of q's dtype or fp32; 0 in a row that sees no key */
    rapt_tensor lse; /* optional (B, H, Lq) fp32: each row's natural log-sum-exp, with the sink */

    /* Optional. Dimensions are matched from the right, and those of extent 1 broadcast. */
    rapt_tensor mask;  /* bool, to (B, H, Lq, Lk); true attends */
    rapt_tensor bias;  /* of q's dtype or fp32, to (B, H, Lq, Lk); -inf hides a key */
    rapt_tensor alibi; /* float slopes, to (sequences, H); adds -slope * |position - key| */
    rapt_tensor sinks; /* float logits, to (H) */

    /* Optional, int32 or int64. Causal masks, windows and ALiBi apply within each sequence; mask
     * and bias are indexed by position in the whole of q and k. The CPU refuses values that are
     * out of range, but for pages that no query reaches. A GPU clamps offsets and lengths, and
     * reads a page out of range as zeros. */
    rapt_tensor q_offsets; /* (sequences + 1): q has batch 1, and sequence s is its rows from
                              q_offsets[s] up to q_offsets[s + 1]. Other rows see no key. */
    rapt_tensor k_offsets; /* (sequences + 1): the same for k and v */
    rapt_tensor k_lengths; /* (sequences): how many of its keys each sequence uses */
    rapt_tensor pages;     /* (sequences, n): k and v are (page count, Hkv, page size, width), and
                              key j of sequence s is on page pages[s][j / page size]. Lk is
                              n * page size. Excludes k_offsets. */

    double scale;   /* used if has_scale; the default is 1 / sqrt(Dqk) */
    double softcap; /* positive, or 0 for none */
    /* A query sees this many keys before and after its position. Windows and ALiBi are aligned as
     * `causal` is, and bottom-right without it. */
    int64_t window_left;
    int64_t window_right;
    uint8_t has_scale;
    uint8_t has_window_left;
    uint8_t has_window_right;
    uint8_t causal; /* a rapt_causal */

    int32_t threads;                /* the most CPU threads to use; 0 for all that are available */
    rapt_parallel_for parallel_for; /* optional; without it rapt uses threads of its own */
    void *pool;                     /* parallel_for's first argument */

    /* Keeps a 16-bit call's softmax weights, and their gradients, at twice the usual precision. */
    uint8_t precise;
    /* Makes a sequence's bits independent of its batch, its padding and the cache's capacity. */
    uint8_t batch_invariant;

    /* Each weight is zeroed with this probability, and the rest are scaled up to match. Which ones
     * depends on the seed and their (batch, head, query, key) alone, on every backend. */
    double dropout;
    uint64_t seed;
    rapt_tensor seed_offset; /* optional (1) int64, added to the seed when the call runs */

    /* Optional, like lse: what rounding lse to fp32 left out. Derivatives need it only where
     * all of a row's logits are huge, as under a bias of -1e9. */
    rapt_tensor lse_rest;

    /* For FP8 keys and values, which stand for the stored number times both of their scales. */
    rapt_tensor k_scale, v_scale;        /* optional fp32, to (sequences, Hkv) */
    double k_scale_value, v_scale_value; /* positive, or 0 for none */

    /* Optional bool, to (sequences, n, n). Query i of a sequence with m <= n queries sees the jth
     * of its last m keys only if element (i, j) is true. n is Lq unless queries are packed; a
     * longer sequence, such as a prefill, then has no tree. */
    rapt_tensor tree_mask;

    /* Optional int32 or int64 of rank 4, to (B, Hkv, Lq, n). A query sees only the keys that it
     * lists, by position in its sequence, and each as often as it lists it. -1 is no key. The CPU
     * refuses any other number outside the sequence, and a GPU takes it for no key. */
    rapt_tensor indices;

    /* Optional bool, to (B, H, ceil(Lq / block_rows), ceil(Lk / block_keys)): a mask with one
     * element for each block of queries and keys. The sizes are positive multiples of 64. */
    rapt_tensor block_mask;
    int32_t block_rows, block_keys;
} rapt_attention_args;

/* The gradients of one attention call. Each has the shape of the tensor that it belongs to. All but
 * d_out are optional; those that are given are overwritten. */
typedef struct rapt_gradient_args {
    uint32_t size;
    uint8_t deterministic; /* repeat bit for bit; else d_q and d_bias on a GPU may not */
    rapt_tensor d_out;     /* an input, of q's dtype */
    rapt_tensor d_lse;     /* an input, fp32 */
    /* Of q's dtype or fp32. Keys that no query sees get 0. */
    rapt_tensor d_q, d_k, d_v;
    /* fp32, or fp64 if q is. Summed over the dimensions of extent 1. */
    rapt_tensor d_bias, d_sinks;
} rapt_gradient_args;

/* The tangents of one attention call, for forward-mode differentiation. Each has the shape of the
 * tensor that it belongs to. All but t_out are optional. */
typedef struct rapt_tangent_args {
    uint32_t size;
    /* Inputs, which are zero if absent. Those of keys that no query sees may hold anything. */
    rapt_tensor t_q, t_k, t_v; /* of their tensors' dtypes */
    rapt_tensor t_bias;        /* of q's dtype or fp32 */
    rapt_tensor t_sinks;       /* of any float dtype */
    rapt_tensor t_out;         /* an output, of q's dtype or fp32 */
    rapt_tensor t_lse;         /* an output, fp32 */
} rapt_tangent_args;

/* Joins the results of the same queries over disjoint sets of keys. */
typedef struct rapt_merge_args {
    uint32_t size;
    int32_t device, device_index;
    int32_t count; /* of parts: 1 to RAPT_MAX_MERGE_PARTS */
    void *stream;
    const rapt_tensor *outs; /* `count` of (B, H, L, D), each of any float dtype */
    const rapt_tensor *lses; /* `count` of (B, H, L) fp32; a part of -inf or +inf is ignored */
    rapt_tensor out;         /* (B, H, L, D), of any float dtype */
    rapt_tensor lse;         /* optional (B, H, L) fp32 */
} rapt_merge_args;

#define RAPT_MAX_MERGE_PARTS 16

/* Writes new tokens into a K/V cache, after the keys that it holds or at given slots. The CPU
 * refuses a token that does not fit, or any index out of range. A GPU skips such a token. */
typedef struct rapt_cache_args {
    uint32_t size;
    int32_t device, device_index;
    void *stream;
    rapt_tensor k, v;             /* (B, Hkv, new tokens, width), of any float dtype */
    rapt_tensor k_cache, v_cache; /* as k and v of rapt_attention_args, of any float dtype or FP8 */
    rapt_tensor k_lengths;        /* (sequences): the keys that each holds; absent with slots */
    rapt_tensor pages;            /* optional, as in rapt_attention_args */
    rapt_tensor offsets;     /* optional (sequences + 1): the new tokens are packed, with B = 1 */
    rapt_tensor new_lengths; /* optional (sequences), int32 or int64: gets the lengths after it */

    /* Optional rotary embedding of the first R columns of k, by the token's place in its sequence.
     * A GPU skips a token that the tables do not reach, and gives zeros for its query. */
    rapt_tensor cos, sin; /* (positions, R / 2) */
    rapt_tensor q, q_out; /* optional (B, H, new tokens, k's width): queries to rotate likewise */
    uint8_t interleaved;  /* pair columns 2i and 2i + 1, rather than i and i + R / 2 */

    /* Optional, int32 or int64, and (B, new tokens) or, if B is 1, (new tokens). A slot is
     * page * page size + row, or -1 to skip the token; no two may be the same. Slots exclude
     * k_lengths, pages and new_lengths. */
    rapt_tensor slots;
    rapt_tensor positions; /* in the rotary tables; may broadcast */

    /* As in rapt_attention_args. An FP8 cache gets the quotient, rounded and clamped to +-448. */
    rapt_tensor k_scale, v_scale;
    double k_scale_value, v_scale_value;

    /* As in rapt_attention_args. */
    int32_t threads;
    rapt_parallel_for parallel_for;
    void *pool;
} rapt_cache_args;

/* A multi-head attention layer: out = linear(attention(linear(query), linear(key), linear(value))),
 * where linear(x) = x weight^T + bias. All tensors have one float dtype. The parts of a packed
 * weight are given as three views. */
typedef struct rapt_layer_args {
    uint32_t size;
    int32_t heads;                                /* divides E */
    rapt_tensor query, key, value;                /* (B, Lq, Eq), (B, Lk, Ek), (B, Lk, Ev) */
    rapt_tensor q_weight, k_weight, v_weight;     /* (E, Eq), (E, Ek), (E, Ev) */
    rapt_tensor out_weight;                       /* (Eo, E) */
    rapt_tensor q_bias, k_bias, v_bias, out_bias; /* optional (E), (E), (E), (Eo) */
    rapt_tensor out;                              /* (B, Lq, Eo) */
} rapt_layer_args;

/* How one shape of call runs, worked out once. It never changes, so threads may share it. */
typedef struct rapt_plan rapt_plan;

typedef struct rapt_explanation {
    uint32_t size;
    int32_t backend; /* a rapt_backend */
    char kernel[64];
    char text[1024]; /* for people: each launch, and why other backends would not run */
} rapt_explanation;

/* The library's RAPT_VERSION. */
RAPT_API int32_t rapt_version(void);

/* Why this thread's latest failed call failed. Valid until its next failure. */
RAPT_API const char *rapt_last_error(void);

/* The backend's name, or NULL if there is none of that number. Numbers have no gaps. */
RAPT_API const char *rapt_backend_name(int32_t backend);

/* Writes one line about a device and the backends that it has, or says why it cannot be used. */
RAPT_API rapt_status rapt_describe_device(int32_t device, int32_t device_index, char *text,
                                          size_t capacity);

/* Does the one-time set-up (kernels, threads) that otherwise falls to the first calls. */
RAPT_API rapt_status rapt_prepare(int32_t device, int32_t device_index);

/* Computes attention. On a GPU it queues work on the stream and returns: it does not allocate,
 * synchronise or read device memory on the host, so it can be captured in a graph. */
RAPT_API rapt_status rapt_attention(const rapt_attention_args *args);

/* The next three read no tensor's data. A NULL data pointer counts as a well aligned one. */

/* The workspace that this call needs. It is often 0 on a GPU. Where it serves speed alone, a call
 * with a workspace_bytes of 0 runs too, on a slower plan than the one that is explained. */
RAPT_API rapt_status rapt_attention_workspace(const rapt_attention_args *args, uint64_t *bytes);

/* A workspace that serves this call and every one that differs from it only by a smaller batch,
 * fewer sequences or shorter lengths. */
RAPT_API rapt_status rapt_attention_workspace_bound(const rapt_attention_args *args,
                                                    uint64_t *bytes);

/* How this call would run. Set explanation->size first. */
RAPT_API rapt_status rapt_attention_explain(const rapt_attention_args *args,
                                            rapt_explanation *explanation);

/* Computes gradients in linear memory. `args` is the forward call's, with its out and lse as they
 * were written and a workspace of the size below. It may have no pages, FP8, tree_mask or
 * indices. */
RAPT_API rapt_status rapt_attention_backward(const rapt_attention_args *args,
                                             const rapt_gradient_args *gradients);

RAPT_API rapt_status rapt_attention_backward_workspace(const rapt_attention_args *args,
                                                       const rapt_gradient_args *gradients,
                                                       uint64_t *bytes);

/* Computes the tangents of out and lse in linear memory, and repeats bit for bit. `args` is as for
 * rapt_attention_backward, with a workspace of the size below. */
RAPT_API rapt_status rapt_attention_tangent(const rapt_attention_args *args,
                                            const rapt_tangent_args *tangents);

RAPT_API rapt_status rapt_attention_tangent_workspace(const rapt_attention_args *args,
                                                      const rapt_tangent_args *tangents,
                                                      uint64_t *bytes);

/* Plans rapt_attention or, if `gradients` is not NULL, rapt_attention_backward, and gives the
 * workspace that it needs. It reads no tensor's data and keeps no pointer. A NULL data pointer
 * counts as a well aligned one. */
RAPT_API rapt_status rapt_plan_create(const rapt_attention_args *args,
                                      const rapt_gradient_args *gradients, rapt_plan **plan,
                                      uint64_t *bytes);

/* Runs like the function that was planned. The data pointers, the workspace, the stream, the seed,
 * parallel_for and pool may differ from the plan's. A call is refused if anything else does, if a
 * tensor's pointer is less well aligned than it was, counting up to 16 bytes, or if v was a view of
 * keys wider than 256 and no longer is. */
RAPT_API rapt_status rapt_plan_run(const rapt_plan *plan, const rapt_attention_args *args,
                                   const rapt_gradient_args *gradients);

/* As rapt_attention_explain, for either pass. */
RAPT_API rapt_status rapt_plan_explain(const rapt_plan *plan, rapt_explanation *explanation);

/* Takes NULL too. Work that is already queued, or captured in a graph, does not need the plan. */
RAPT_API void rapt_plan_destroy(rapt_plan *plan);

/* These two need no workspace, and can be captured like rapt_attention. */
RAPT_API rapt_status rapt_merge(const rapt_merge_args *args);
RAPT_API rapt_status rapt_cache_append(const rapt_cache_args *args);

/* Runs a layer. `attention` gives the device, the workspace, the masks and every other option; its
 * q, k, v and out are absent. On a GPU a small layer is one kernel and needs no workspace. A larger
 * one loads cuBLAS on its first call, which must not be under graph capture. */
RAPT_API rapt_status rapt_layer(const rapt_layer_args *layer, const rapt_attention_args *attention);

RAPT_API rapt_status rapt_layer_workspace(const rapt_layer_args *layer,
                                          const rapt_attention_args *attention, uint64_t *bytes);

#ifdef __cplusplus
}
#endif
#endif
