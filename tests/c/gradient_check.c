/* Judges d_q, d_k and d_v element by element. Each is a sum of rounded terms that may cancel, so it
 * may be off by a few roundings of the root of their squares' sum, and of its own value. */
#include "case.h"
#include "core/validate.h"
#include "reference/definition.h"

static double *square_at(const Tensor *t, int32_t batch, int32_t head, int32_t row) {
    return (double *)t->view.data + view_index(&t->view, batch, head, row, 0);
}

/* V is unit normal, so the norm of a row of d_out is the size of its weights' gradients. */
static void add_row_terms(const Request *r, const QueryRow *row, const Tensor *squares, double unit) {
 const Problem *p = &r->problem;
    const Sequence *s = &row->sequence;
    const int32_t position = s->q_start + row->query, kv_head = row->head / p->group;
    const double lse = row_value(&p->lse, s->q_batch, row->head, position) + (double)row_value(&p->lse_rest, s->q_batch, row->head, position);
    /* A subnormal weight or d_logit rounds like one of this size. */
 const double least = p->q.dtype == RAPT_FLOAT16 ? 0x1p-25 / unit : 0x1p-100;
    double q[MAX_WIDTH], d_out[MAX_WIDTH], size = pow(row_value(&r->gradients.d_lse, s->q_batch, row->head, position), 2);
    for (int32_t i = 0; i < p->qk_width; i++)
        q[i] = pow(p->scale * load_double(&p->q, index_in_row(&p->q, row, i)), 2);
    for (int32_t i = 0; i < p->v_width; i++)
        size += d_out[i] = pow(p->kept_scale * load_double(&r->gradients.d_out, index_in_row(&r->gradients.d_out, row, i)), 2);
    double *d_q = square_at(&squares[Q], s->q_batch, row->head, position);
    for (int32_t key = row->keys.begin; key < row->keys.end; key++) {
        const double score = score_of(p, row, key), weight = fmax(exp(score - lse), least);
        if (score == -INFINITY) continue;
        const KeyPlace place = locate_key(p, s, key);
        const double d_logit = fmax(weight * weight * size, least * least);
        double *d_k = square_at(&squares[K], place.batch, kv_head, place.row), *d_v = square_at(&squares[V], place.batch, kv_head, place.row);
        for (int32_t i = 0; i < p->qk_width; i++) {
            const double k = p->scale * cache_element(p, &p->k, row, place, i);
            d_q[i] += d_logit * k * k;
            d_k[i] += d_logit * q[i];
        }
        for (int32_t i = 0; i < p->v_width; i++)
            d_v[i] += weight * weight * d_out[i];
    }
}

static void compare(const Case *c, int32_t which, const Tensor *actual, const Tensor *expected, const Tensor *squares, double unit) {
    const double spacing = actual->view.dtype == RAPT_FLOAT16 ? 0x1p-24 : 0;
    for (int64_t n = 0; n < element_count(actual); n++) {
        int32_t at[4];
        const double a = load_double(&actual->view, locate(actual, n, at)), e = load_double(&expected->view, n);
        const double terms = sqrt(load_double(&squares->view, n));
        if (!EXPECT(fabs(a - e) <= unit * (4 * terms + fabs(e)) + (terms ? spacing : 0), "%s: d_%c[%d, %d, %d, %d] is %.9g, not %.9g, of terms %.3g",
                    c->name, "qkv"[which], at[0], at[1], at[2], at[3], a, e, terms))
            return;
    }
}

void compare_input_gradients(const Case *c, const Call *call, const Call *oracle, double unit) {
    const rapt_attention_args args = args_on_host(oracle);
    const Arguments both = {c->expand_heads ? with_expanded_heads(args) : args, gradients_of(oracle, false)};
    Request request;
    if (!EXPECT(!rapt_validate(&both, &request), "%s: %s", c->name, rapt_last_error())) return;
    Tensor squares[3];
    for (int32_t i = Q; i <= V; i++) {
        squares[i] = new_tensor(RAPT_FLOAT64, 4, oracle->tensors[D_Q + i].host.shape, DENSE);
        memset(squares[i].memory, 0, squares[i].bytes);
    }
    QueryRow row;
    for (int64_t number = 0; number < row_numbers(&request.problem); number++)
        if (find_row(&request.problem, number, &row)) add_row_terms(&request, &row, squares, unit);
    for (int32_t i = Q; i <= V; i++) {
        compare(c, i, &call->tensors[D_Q + i], &oracle->tensors[D_Q + i], &squares[i], unit);
        free_tensor(&squares[i]);
    }
}
