/* Runs a case's tangent pass, works out t_out and t_lse in double, and judges them element by
 * element, as gradient_check.c does. */
#include "case.h"
#include "core/tangents.h"
#include "core/validate.h"
#include "reference/definition.h"

static rapt_status run_tangents_with_workspace(rapt_attention_args args,
                                               const rapt_tangent_args *tangents) {
    TRY(rapt_attention_tangent_workspace(&args, tangents, &args.workspace_bytes));
    Tensor workspace =
        new_tensor(RAPT_BOOL, 1, &(int64_t){(int64_t)args.workspace_bytes}, MISALIGNED);
    args.workspace = upload(&workspace).data;
    const rapt_status status = rapt_attention_tangent(&args, tangents);
    download(&workspace); /* waits for the GPU */
    free_tensor(&workspace);
    return status;
}

rapt_status (*run_tangents)(rapt_attention_args,
                            const rapt_tangent_args *) = run_tangents_with_workspace;

static rapt_tangent_args describe(Tensor *tangents, bool on_target) {
    rapt_tangent_args t = {sizeof t};
    rapt_tensor *fields[] = {&t.t_q, &t.t_k, &t.t_v, &t.t_bias, &t.t_sinks, &t.t_out, &t.t_lse};
    for (int32_t i = 0; i < TANGENTS; i++)
        *fields[i] = on_target ? upload(&tangents[i]) : tangents[i].host;
    return t;
}

/* Returns false if it is refused, as the manual says that it is. */
static bool run_on_target(const Case *c, Call *call, Tensor *tangents, bool expands) {
    download(&call->tensors[LSE_REST]); /* as all are uploaded again */
    rapt_attention_args args = args_on_target(call);
    rapt_tangent_args t = describe(tangents, true);
    if (expands) {
        args = with_expanded_heads(args);
        t.t_k.shape[HEAD] = t.t_v.shape[HEAD] = c->heads;
        t.t_k.stride[HEAD] = t.t_v.stride[HEAD] = 0;
    }
    const bool is_refused = target.backend == RAPT_BACKEND_HOPPER && !c->precise && c->batch &&
                            c->heads && c->q_len &&
                            (max_i32(c->width, c->v_width) > 128 || !c->k_len);
    const rapt_status status = run_tangents(args, &t);
    download(&tangents[T_OUT]);
    download(&tangents[T_LSE]);
    return EXPECT(status == (is_refused ? RAPT_UNSUPPORTED : RAPT_OK), "%s: status %d: %s", c->name,
                  status, status ? rapt_last_error() : "its tangents were served") &&
           !status;
}

/* Q, K and V as dense doubles, and then their tangents, with zeros for those that are absent. */
typedef struct Doubles {
    Tensor inputs[3], tangents[3];
} Doubles;

static Tensor as_doubles(const View *view, const int64_t *shape) {
    Tensor t = new_tensor(RAPT_FLOAT64, 4, shape, DENSE);
    EACH_ELEMENT (e, &t)
        store_double(&t.view, e.number, view->dtype ? value_at(view, e.at) : 0);
    return t;
}

/* A sum of rounded terms that may cancel. */
typedef struct Sum {
    double value, squares;
} Sum;

/* `size` is that of a typical term. */
static void add_term(Sum *sum, double term, double size) {
    sum->value += term;
    sum->squares += size * size;
}

static bool expect_sum(const Case *c, const char *what, const View *view, const QueryRow *row,
                       int32_t column, Sum sum, double unit) {
    if (!view->dtype) return true;
    const double actual = load_double(view, index_in_row(view, row, column)),
                 terms = sqrt(sum.squares),
                 spacing = view->dtype == RAPT_FLOAT16 && terms ? 0x1p-24 : 0;
    return EXPECT(fabs(actual - sum.value) <= unit * (4 * terms + fabs(sum.value)) + spacing,
                  "%s: %s[%d, %d, %d, %d] is %.9g, not %.9g, of terms %.3g", c->name, what,
                  row->sequence.q_batch, row->head, row->sequence.q_start + row->query, column,
                  actual, sum.value, terms);
}

/* `p` has the doubles for its q and k. */
static bool judge_row(const Case *c, const Problem *p, const Problem *t, const Doubles *d,
                      const QueryRow *row, double unit) {
    const int32_t batch = row->sequence.q_batch, position = row->sequence.q_start + row->query,
                  head = row->head, kv_head = head / p->group;
    const double lse = row_value(&p->lse, batch, head, position),
                 rest = row_value(&p->lse_rest, batch, head, position);
    const double *q = row_at(&d->inputs[Q], batch, head, position),
                 *t_q = row_at(&d->tangents[Q], batch, head, position);
    /* A subnormal P or H rounds like one of this size. */
    const double least = c->dtype == RAPT_FLOAT16 ? 0x1p-25 / unit : 0x1p-100;
    Sum t_out[MAX_WIDTH] = {0}, t_lse = {0};
    const double sink = t->sinks.dtype ? load_double(&p->sinks, head * p->sinks.stride[HEAD]) : 0;
    if (t->sinks.dtype && sink != -INFINITY)
        add_term(&t_lse,
                 exp(sink - lse - rest) * load_double(&t->sinks, head * t->sinks.stride[HEAD]),
                 exp(sink - lse - rest));
    for (int32_t key = row->keys.begin; key < row->keys.end; key++) {
        const double score = score_of(p, row, key), weight = exp(score - lse - rest);
        if (score == -INFINITY) continue;
        const KeyPlace at = locate_key(p, &row->sequence, key);
        const double *k = row_at(&d->inputs[K], at.batch, kv_head, at.row),
                     *t_k = row_at(&d->tangents[K], at.batch, kv_head, at.row),
                     *v = row_at(&d->inputs[V], at.batch, kv_head, at.row),
                     *t_v = row_at(&d->tangents[V], at.batch, kv_head, at.row);
        double product = 0, squares = 0;
        for (int32_t i = 0; i < p->qk_width; i++) {
            product += t_q[i] * k[i] + q[i] * t_k[i];
            squares += t_q[i] * k[i] * t_q[i] * k[i] + q[i] * t_k[i] * q[i] * t_k[i];
        }
        const double squashed =
            p->softcap > 0 ? tanh(p->scale * dot(q, k, p->qk_width) / p->softcap) : 0;
        const double t_bias =
            t->bias.dtype ? load_double(&t->bias, index_in_row(&t->bias, row, at.row)) : 0;
        const double weighted = weight * (p->scale * product * (1 - squashed * squashed) + t_bias),
                     size = weight * sqrt(p->scale * p->scale * squares + t_bias * t_bias),
                     kept = dropout_factor(p, row, key);
        add_term(&t_lse, weighted, fmax(size, 0x1p-100));
        const double h_size = kept * fmax(size, least), p_size = kept * fmax(weight, least);
        for (int32_t i = 0; i < p->v_width; i++) {
            add_term(&t_out[i], kept * weighted * v[i], h_size * v[i]);
            add_term(&t_out[i], kept * weight * t_v[i], p_size * t_v[i]);
        }
    }
    for (int32_t i = 0; i < p->v_width; i++) {
        const double out = load_double(&p->out, index_in_row(&p->out, row, i));
        add_term(&t_out[i], -t_lse.value * out, sqrt(t_lse.squares) * out);
        if (!expect_sum(c, "t_out", &t->out, row, i, t_out[i], unit)) return false;
    }
    return expect_sum(c, "t_lse", &t->lse, row, 0, t_lse, 4e-6);
}

/* It takes the output that the target gave, rounding and all, unless a precise pass has worked it
 * out again. */
static void judge(const Case *c, const Call *plain, const Call *oracle, Tensor *tangents,
                  double unit) {
    Arguments arguments = {args_on_host(oracle)};
    if (!c->precise) arguments.args.out = plain->tensors[OUT].host;
    const rapt_tangent_args described = describe(tangents, false);
    Request r;
    if (!EXPECT(!rapt_read_tangents(&described, &arguments) && !rapt_validate(&arguments, &r),
                "%s: %s", c->name, rapt_last_error()))
        return;
    Problem *p = &r.problem;
    const Problem t = tangents_of(p, &r.gradients);
    const rapt_attention_args *a = &arguments.args;
    Doubles d = {
        {as_doubles(&p->q, a->q.shape), as_doubles(&p->k, a->k.shape),
         as_doubles(&p->v, a->v.shape)},
        {as_doubles(&t.q, a->q.shape), as_doubles(&t.k, a->k.shape), as_doubles(&t.v, a->v.shape)}};
    p->q = d.inputs[Q].view, p->k = d.inputs[K].view;
    QueryRow row;
    for (int64_t number = 0; number < row_numbers(p); number++)
        if (find_row(p, number, &row) && !judge_row(c, p, &t, &d, &row, unit)) break;
    for (int32_t i = Q; i <= V; i++)
        free_tensor(&d.inputs[i]), free_tensor(&d.tangents[i]);
}

void check_tangents(const Case *c, Call *call, Call *plain, const Call *oracle, double unit) {
    Tensor tangents[TANGENTS], plain_tangents[TANGENTS];
    make_tangents(c, call, false, tangents);
    make_tangents(c, plain, true, plain_tangents);
    if (run_on_target(c, plain, plain_tangents, false) &&
        run_on_target(c, call, tangents, c->expand_heads)) {
        judge(c, plain, oracle, plain_tangents,
              c->precise && c->fp32_out ? fmin(unit, 2e-5) : unit);
        for (int32_t i = T_OUT; i < TANGENTS && tangents[i].memory; i++) {
            compare_bits(c, i == T_OUT ? "t_out" : "t_lse", &tangents[i], &plain_tangents[i]);
            erase(c, &tangents[i]);
        }
    }
    for (int32_t i = 0; i < TANGENTS; i++)
        free_tensor(&tangents[i]), free_tensor(&plain_tangents[i]);
}
