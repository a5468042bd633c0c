#include "reference/reference.h"

#include "reference/definition.h"

const char *rapt_reference_refusal(const Problem *problem, const Device *device) { return NULL; }

void rapt_reference_plan(const Problem *problem, const Device *device, Plan *plan) {
    plan->kernel = "reference";
}

uint64_t rapt_reference_workspace_bound(const Problem *problem, const Device *device) { return 0; }

void rapt_reference_describe(const Problem *problem, const Device *device, const Plan *plan,
                             Text *text) {
    rapt_append(text, "method: plain loops in double, far slower than any other backend\n");
}

static void attend_row(const Problem *p, const QueryRow *row) {
    double values[MAX_WIDTH];
    for (int32_t i = 0; i < p->v_width; i++)
        values[i] = 0;
    RowTotal total = start_total(p, row);
    for (int32_t key = row->keys.begin; key < row->keys.end; key++) {
        double score = score_of(p, row, key), decay;
        if (score == -INFINITY) continue;
        double weight = add_score(&total, score, &decay) * dropout_factor(p, row, key);
        KeyPlace place = locate_key(p, &row->sequence, key);
        for (int32_t i = 0; i < p->v_width; i++)
            values[i] = values[i] * decay + weight * cache_element(p, &p->v, row, place, i);
    }
    for (int32_t i = 0; i < p->v_width; i++)
        store_output(p, row, total, i, values[i]);
    store_lse(p, row, total);
}

static rapt_status run(const Problem *p, const Device *device, const Plan *plan,
                       const Resources *resources) {
    QueryRow row;
    for (int64_t number = 0; number < row_numbers(p); number++)
        if (find_row(p, number, &row)) attend_row(p, &row);
    return RAPT_OK;
}

const Backend rapt_host_reference = {RAPT_BACKEND_REFERENCE,  rapt_reference_refusal,
                                     rapt_reference_plan,     rapt_reference_workspace_bound,
                                     rapt_reference_describe, run};
