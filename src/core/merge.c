/* The entry point that joins partial results. */
#include "core/tensor.h"

static rapt_status check_part(const char *out_name, const rapt_tensor *out, const char *lse_name,
                              const rapt_tensor *lse, const int64_t *shape) {
    TRY(rapt_check_tensor(out_name, out, FLOAT_DTYPES, 4));
    TRY(rapt_check_shape(out_name, out, shape, "that of outs[0]"));
    if (!lse) return RAPT_OK;
    TRY(rapt_check_tensor(lse_name, lse, DTYPE_BIT(RAPT_FLOAT32), 3));
    return rapt_check_shape(lse_name, lse, shape, "(batch, heads, queries)");
}

rapt_status rapt_merge(const rapt_merge_args *given) {
    rapt_merge_args a;
    TRY(rapt_read_struct("args", given, &a, sizeof a, END_OF(rapt_merge_args, lse)));
    if (a.count < 1 || a.count > RAPT_MAX_MERGE_PARTS)
        return INVALID("count is %d; expected 1 to %d", a.count, RAPT_MAX_MERGE_PARTS);
    if (!a.outs || !a.lses) return INVALID("outs or lses is NULL; expected %d tensors", a.count);
    const int64_t *shape = a.outs->shape;
    Task task = {TASK_MERGE, .merge = {.count = a.count}};
    Argument arguments[2 * RAPT_MAX_MERGE_PARTS + 2] = {{"out", &a.out, true},
                                                        {"lse", &a.lse, true}};
    char names[RAPT_MAX_MERGE_PARTS][2][16];
    for (int32_t i = 0; i < a.count; i++) {
        rapt_append(&(Text){names[i][0], sizeof names[i][0]}, "outs[%d]", i);
        rapt_append(&(Text){names[i][1], sizeof names[i][1]}, "lses[%d]", i);
        TRY(check_part(names[i][0], &a.outs[i], names[i][1], &a.lses[i], shape));
        arguments[2 * i + 2] = (Argument){names[i][0], &a.outs[i]};
        arguments[2 * i + 3] = (Argument){names[i][1], &a.lses[i]};
        task.merge.outs[i] = rapt_view_of(&a.outs[i], 4);
        task.merge.lses[i] = rapt_view_of(&a.lses[i], 3);
    }
    TRY(check_part("out", &a.out, "lse", is_given(&a.lse) ? &a.lse : NULL, shape));
    if (shape[COLUMN] > MAX_WIDTH)
        return INVALID("out has width %ld; expected at most %d", shape[COLUMN], MAX_WIDTH);
    task.merge.out = rapt_view_of(&a.out, 4);
    task.merge.lse = rapt_view_of(&a.lse, 3);
    for (int32_t i = 0; i < 4; i++)
        task.merge.extent[i] = (int32_t)shape[i];
    if (__builtin_mul_overflow(shape[BATCH] * shape[HEAD], shape[ROW], &task.rows))
        return INVALID("out has more than 2^63 rows; expected fewer");
    Device device;
    TRY(rapt_open_device(a.device, a.device_index, &device));
    TRY(rapt_check_memory(&device, arguments, 2 * a.count + 2));
    return rapt_run_task(&device, a.stream, &task);
}
