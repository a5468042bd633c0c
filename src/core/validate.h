/* From a caller's structs to a Request, with every check on the way. */
#pragma once

#include "core/plan.h"
#include "core/tensor.h"

/* What only the Python binding gives; see Problem. */
typedef struct Extras {
    rapt_tensor partial_blocks; /* int32, broadcast like block_mask */
    rapt_tensor partial_bits;   /* dense int32 (patterns, 2, block_rows * block_keys / 32) */
    const ScoreFunction *score_function; /* in place of all other score mods, and only on a GPU */
} Extras;

/* A caller's structs, at this release's sizes. A forward call's gradients have a size of 0. */
typedef struct Arguments {
    rapt_attention_args args;
    rapt_gradient_args gradients;
    Extras extras;
    bool are_tangents; /* the gradients, if there are any: t_q is in d_q, and so on */
} Arguments;

/* A tensor of Arguments, and its view in a Request. */
typedef struct Operand {
    const char *name;
    size_t tensor, view;
    int32_t rank;
    enum { READ, WRITTEN_FORWARD, WRITTEN_BACKWARD } use;
    const char *tangent_name; /* of a gradient */
} Operand;

enum { FORWARD_OPERANDS = 22, OPERANDS = 29 };
extern const Operand rapt_operands[OPERANDS];

static inline int32_t count_operands(const Arguments *call) {
    return call->gradients.size ? OPERANDS : FORWARD_OPERANDS;
}

static inline const rapt_tensor *tensor_of(const Arguments *call, int32_t operand) {
    return (const rapt_tensor *)((const char *)call + rapt_operands[operand].tensor);
}

static inline Mode mode_of_call(const Arguments *call) {
    return !call->gradients.size ? MODE_FORWARD : call->are_tangents ? MODE_TANGENT : MODE_BACKWARD;
}

/* `gradients` is NULL for a forward call. */
rapt_status rapt_read_arguments(const rapt_attention_args *args,
                                const rapt_gradient_args *gradients, Arguments *call);

/* Turns a forward call into that of its tangents. */
rapt_status rapt_read_tangents(const rapt_tangent_args *tangents, Arguments *call);

/* Also opens the device. Reads no tensor's data. */
rapt_status rapt_validate(const Arguments *call, Request *request);

/* Whether V is a view of wide keys, as a latent cache is. Two NULL pointers need a narrower V. */
bool rapt_shares_kv(const rapt_attention_args *args);

/* Checks offsets, lengths, indices and the pages that queries reach, all in host memory. */
rapt_status rapt_check_indices(const Problem *problem);
rapt_status rapt_check_page(const Problem *problem, const Sequence *sequence, int32_t key);

enum { MOST_MORE_ARGUMENTS = 12 };

/* rapt_check_memory for the call's tensors, its workspace and `count` more. */
rapt_status rapt_check_call_memory(const Arguments *call, const Device *device, bool checks_places,
                                   uint64_t workspace_bytes, const Argument *more, int32_t count);

Resources rapt_resources_of(const rapt_attention_args *args, uint64_t workspace_bytes);

static inline bool has_rows(const Problem *p) { return p->batch && p->heads && p->q_len; }

/* The caller's workspace may start anywhere. */
static inline uint64_t with_alignment_room(uint64_t bytes) {
    return bytes ? bytes + WORKSPACE_ALIGNMENT - 1 : 0;
}
