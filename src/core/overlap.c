/* Both questions become one: has sum(step[i] * x[i]) = target a solution with 0 <= x[i] <=
 * most[i]? Taking the largest step first leaves one or two candidates a level in nested layouts. */
#include "core/overlap.h"

#include <stdlib.h>

enum { MAX_TERMS = 9, SEARCH_BUDGET = 1 << 20 };

typedef struct Term {
    int64_t step, most;
} Term;

typedef struct Equation {
    Term terms[MAX_TERMS]; /* by falling step */
    int32_t count, budget;
} Equation;

static void add_term(Equation *equation, int64_t step, int64_t most) {
    if (step == 0 || most == 0) return;
    int32_t at = equation->count++;
    for (; at > 0 && equation->terms[at - 1].step < step; at--)
        equation->terms[at] = equation->terms[at - 1];
    equation->terms[at] = (Term){step, most};
}

static void add_dimensions(Equation *equation, const rapt_tensor *tensor, int64_t unit) {
    for (int32_t i = 0; i < tensor->rank; i++)
        if (tensor->shape[i] > 1)
            add_term(equation, llabs(tensor->stride[i]) * unit, tensor->shape[i] - 1);
}

static int64_t reach_from(const Equation *equation, int32_t first) {
    int64_t reach = 0;
    for (int32_t i = first; i < equation->count; i++)
        reach += equation->terms[i].step * equation->terms[i].most;
    return reach;
}

// NOLINTNEXTLINE(misc-no-recursion): at most MAX_TERMS deep
static bool solvable(Equation *equation, int32_t first, int64_t target) {
    if (first == equation->count || target <= 0) return target == 0;
    Term term = equation->terms[first++];
    while (first < equation->count && equation->terms[first].step == term.step)
        term.most += equation->terms[first++].most;
    int64_t least = ceil_div(max_i64(target - reach_from(equation, first), 0), term.step);
    for (int64_t x = min_i64(term.most, target / term.step); x >= least; x--)
        if (--equation->budget < 0 || solvable(equation, first, target - x * term.step))
            return true;
    return false;
}

typedef struct Span {
    uintptr_t first, last; /* bytes */
} Span;

static Span span_of(const rapt_tensor *tensor) {
    int64_t bytes = dtype_bytes(tensor->dtype), below = 0, above = bytes - 1;
    for (int32_t i = 0; i < tensor->rank; i++) {
        int64_t reach = tensor->stride[i] * (tensor->shape[i] - 1) * bytes;
        *(reach < 0 ? &below : &above) += llabs(reach);
    }
    return (Span){(uintptr_t)tensor->data - (uintptr_t)below,
                  (uintptr_t)tensor->data + (uintptr_t)above};
}

/* Counts up from a's first byte and down from b's last, until the two meet. */
bool rapt_overlap(const rapt_tensor *a, const rapt_tensor *b) {
    Span span_a = span_of(a), span_b = span_of(b);
    if (span_a.last < span_b.first || span_b.last < span_a.first) return false;
    Equation equation = {.budget = SEARCH_BUDGET};
    add_dimensions(&equation, a, dtype_bytes(a->dtype));
    add_dimensions(&equation, b, dtype_bytes(b->dtype));
    add_term(&equation, 1, dtype_bytes(a->dtype) + dtype_bytes(b->dtype) - 2);
    return solvable(&equation, 0, (int64_t)(span_b.last - span_a.first));
}

/* Two indices meet if they first differ, by 1 or more, in a dimension whose step the smaller
 * dimensions can undo, each moving by up to its extent in either direction. */
bool rapt_overlaps_itself(const rapt_tensor *tensor) {
    for (int32_t i = 0; i < tensor->rank; i++)
        if (tensor->shape[i] > 1 && tensor->stride[i] == 0) return true;
    Equation dimensions = {0};
    add_dimensions(&dimensions, tensor, 1);
    for (int32_t i = 0; i < dimensions.count; i++) {
        Term leading = dimensions.terms[i];
        int64_t reach = reach_from(&dimensions, i + 1);
        if (reach < leading.step) continue;
        Equation equation = {.budget = SEARCH_BUDGET};
        add_term(&equation, leading.step, leading.most - 1);
        for (int32_t j = i + 1; j < dimensions.count; j++)
            add_term(&equation, dimensions.terms[j].step, 2 * dimensions.terms[j].most);
        if (solvable(&equation, 0, reach - leading.step)) return true;
    }
    return false;
}
