/* From a caller's rapt_attention_args to a Problem, with every check on the way. */
#ifndef RAPT_CORE_VALIDATE_H
#define RAPT_CORE_VALIDATE_H

#include "core/tensor.h"

/* Copies `given` to `args`. Reads no tensor's data. */
rapt_status rapt_read_attention(const rapt_attention_args *given, rapt_attention_args *args,
                                Problem *problem);

/* Checks offsets, lengths and pages, which must be in host memory. */
rapt_status rapt_check_indices(const Problem *problem);
rapt_status rapt_check_page(const Problem *problem, const Sequence *sequence, int32_t key);

enum { MOST_MORE_ARGUMENTS = 16 };

/* rapt_check_memory for the call's tensors, its workspace and `count` more. */
rapt_status rapt_check_attention_memory(const rapt_attention_args *args, const Device *device,
                                        uint64_t workspace_bytes, bool writes_results,
                                        const Argument *more, int32_t count);

Resources rapt_resources_of(const rapt_attention_args *args, uint64_t workspace_bytes);

static inline bool has_rows(const Problem *p) { return p->batch && p->heads && p->q_len; }

/* The caller's workspace may start anywhere. */
static inline uint64_t with_alignment_room(uint64_t bytes) {
    return bytes ? bytes + WORKSPACE_ALIGNMENT - 1 : 0;
}

#endif
