/* Works out d_q, d_k and d_v in one pass in double, and judges a call's element by element. Each is
 * a sum of rounded terms that may cancel, so it may be off by a few roundings of the root of their
 * squares' sum, and of its own value. */
#include "case.h"
#include "core/validate.h"
#include "reference/definition.h"

/* For each of Q, K and V, in dense doubles of its gradient's shape. */
typedef struct Sums {
    Tensor inputs[3], gradients[3], squares[3];
} Sums;

/* Adds factor * x to a row of a gradient, where `size` is that of a typical factor. */
static void add_term(const Sums *sums, int32_t which, KeyPlace place, int32_t head, double factor,
                     double size, const double *x) {
    double *gradient = row_at(&sums->gradients[which], place.batch, head, place.row);
    double *squares = row_at(&sums->squares[which], place.batch, head, place.row);
    for (int64_t i = 0, width = sums->gradients[which].host.shape[COLUMN]; i < width; i++) {
        gradient[i] += factor * x[i];
        squares[i] += size * size * x[i] * x[i];
    }
}

static void add_row(const Request *r, const QueryRow *row, const Sums *sums, double unit) {
    const Problem *p = &r->problem;
    const KeyPlace query = {row->sequence.q_batch, row->sequence.q_start + row->query};
    const int32_t kv_head = row->head / p->group;
    const double lse = row_value(&p->lse, query.batch, row->head, query.row);
    const double rest = row_value(&p->lse_rest, query.batch, row->head, query.row);
    const double d_lse = row_value(&r->gradients.d_lse, query.batch, row->head, query.row);
    const double *q = row_at(&sums->inputs[Q], query.batch, row->head, query.row);
    double d_out[MAX_WIDTH] = {0}, delta = -d_lse;
    for (int32_t i = 0; i < p->v_width; i++) {
        d_out[i] = load_double(&r->gradients.d_out, index_in_row(&r->gradients.d_out, row, i));
        delta += d_out[i] * load_double(&p->out, index_in_row(&p->out, row, i));
    }
    /* V is unit normal, so this is the size of a weight's gradient. */
    const double size = hypot(p->kept_scale * sqrt(dot(d_out, d_out, p->v_width)), d_lse);
    /* A subnormal weight or d_logit rounds like one of this size. */
    const double least = p->q.dtype == RAPT_FLOAT16 ? 0x1p-25 / unit : 0x1p-100;
    Problem wide = *p; /* the same scores, without a conversion for each product */
    wide.q = sums->inputs[Q].view, wide.k = sums->inputs[K].view;
    for (int32_t key = row->keys.begin; key < row->keys.end; key++) {
        const double score = score_of(&wide, row, key), weight = exp(score - lse - rest);
        if (score == -INFINITY) continue;
        const KeyPlace place = locate_key(p, &row->sequence, key);
        const double *k = row_at(&sums->inputs[K], place.batch, kv_head, place.row);
        const double *v = row_at(&sums->inputs[V], place.batch, kv_head, place.row);
        const double kept = dropout_factor(p, row, key);
        const double squashed =
            p->softcap > 0 ? tanh(p->scale * dot(q, k, p->qk_width) / p->softcap) : 0;
        const double d_product = weight * (kept * dot(d_out, v, p->v_width) - delta) *
                                 (1 - squashed * squashed) * p->scale;
        const double d_size = fmax(fmax(weight, least) * size, least) * p->scale;
        add_term(sums, Q, query, row->head, d_product, d_size, k);
        add_term(sums, K, place, kv_head, d_product, d_size, q);
        add_term(sums, V, place, kv_head, weight * kept, fmax(weight, least) * kept, d_out);
    }
}

static void compare(const Case *c, int32_t which, const Tensor *actual, const Sums *sums,
                    double unit) {
    const double spacing = actual->view.dtype == RAPT_FLOAT16 ? 0x1p-24 : 0;
    EACH_ELEMENT (each, actual) {
        const int32_t *at = each.at;
        const double a = value_at(&actual->view, at),
                     e = load_double(&sums->gradients[which].view, each.number);
        const double terms = sqrt(load_double(&sums->squares[which].view, each.number));
        if (!EXPECT(fabs(a - e) <= unit * (4 * terms + fabs(e)) + (terms ? spacing : 0),
                    "%s: d_%c[%d, %d, %d, %d] is %.9g, not %.9g, of terms %.3g", c->name,
                    "qkv"[which], at[0], at[1], at[2], at[3], a, e, terms))
            return;
    }
}

static Tensor new_zeros(const int64_t *shape) {
    Tensor t = new_tensor(RAPT_FLOAT64, 4, shape, DENSE);
    memset(t.memory, 0, t.bytes);
    return t;
}

void compare_input_gradients(const Case *c, const Call *call, const rapt_attention_args *args,
                             const rapt_gradient_args *gradients, double unit) {
    Request request;
    if (!EXPECT(!rapt_validate(&(Arguments){*args, *gradients}, &request), "%s: %s", c->name,
                rapt_last_error()))
        return;
    const View inputs[] = {request.problem.q, request.problem.k, request.problem.v};
    Sums sums;
    for (int32_t i = Q; i <= V; i++) {
        const int64_t *shape = call->tensors[D_Q + i].host.shape;
        sums.inputs[i] = new_zeros(shape), sums.gradients[i] = new_zeros(shape),
        sums.squares[i] = new_zeros(shape);
        EACH_ELEMENT (e, &sums.inputs[i])
            store_double(&sums.inputs[i].view, e.number, value_at(&inputs[i], e.at));
    }
    QueryRow row;
    for (int64_t number = 0; number < row_numbers(&request.problem); number++)
        if (find_row(&request.problem, number, &row)) add_row(&request, &row, &sums, unit);
    for (int32_t i = Q; i <= V; i++) {
        compare(c, i, &call->tensors[D_Q + i], &sums, unit);
        free_tensor(&sums.inputs[i]), free_tensor(&sums.gradients[i]),
            free_tensor(&sums.squares[i]);
    }
}
