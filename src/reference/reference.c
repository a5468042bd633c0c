#include "reference/reference.h"

#include "reference/definition.h"

const Variant rapt_reference_variants[] = {{~0U, ~0U, MAX_WIDTH, MAX_WIDTH, "reference"}, {0}};

int32_t rapt_offer_reference(const Request *request, const Variant *variant, Candidate *offers) {
    offers->time = INFINITY;
    return 1;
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

static rapt_status attend(void *params, const Launch *launch, const Run *run) {
    rapt_bind_problem(run, params);
    QueryRow row;
    for (int64_t number = 0; number < row_numbers(params); number++)
        if (find_row(params, number, &row)) attend_row(params, &row);
    return RAPT_OK;
}

static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    rapt_add_launch(plan, (Launch){"reference", attend, .variant = chosen->variant, REFERENCE_NOTE},
                    &r->problem, sizeof r->problem);
}

const Family rapt_host_reference = {RAPT_BACKEND_REFERENCE, .variants = rapt_reference_variants,
                                    .offer = rapt_offer_reference, lay_out};
