/* Usage: fit_costs < TIMES > hopper_costs.inc. Fits the planner's constants to what measure_costs
 * timed on an H100, starting from the present ones. It needs no GPU.
 *
 * The loss is the time that wrong choices would lose, and the estimates' error and each constant's
 * drift, which keep them near their meanings. Long calls count for more. Every fifth shape is held
 * out, and reported apart. */
#include "cuda/common/costs.h"
#include "shape.h"

enum { MOST_SHAPES = 4096, CONSTANTS = sizeof(Costs) / sizeof(double), ROUNDS = 60 };

typedef struct Timing {
    const Variant *variant;
    int32_t way;
    double time;
} Timing;

typedef struct Sample {
    Request request;
    Timing timings[MOST_CANDIDATES];
    int32_t count;
    double best;
} Sample;

static Sample samples[MOST_SHAPES];
static int32_t sample_count;
static double sharpness; /* of the choice; a blurred one has fewer local minima */
static union {
    Costs costs;
    double constants[CONSTANTS];
} present, fitted;

static const Variant *variant_named(const char *name) {
    for (const Family *const *family = rapt_cuda_platform.families; *family; family++)
        for (const Variant *v = (*family)->variants; v->name; v++)
            if (strcmp(v->name, name) == 0) return v;
    return NULL;
}

static bool read_sample(char *line, Sample *s) {
    Shape shape;
    char *rest = read_shape(line, &shape);
    const Arguments arguments = arguments_of(shape, RAPT_CPU);
    if (rapt_validate(&arguments, &s->request)) return false;
    s->request.device =
        (Device){&rapt_cuda_platform, RAPT_CUDA, 0, 90, 132, 50 << 20, 227 << 10, &fitted.costs};
    s->best = INFINITY;
    for (const char *name; (name = strtok_r(rest, " \n", &rest)); s->count++) {
        const int32_t way = (int32_t)strtol(rest, &rest, 10);
        s->timings[s->count] = (Timing){variant_named(name), way, strtod(rest, &rest)};
        s->best = fmin(s->best, s->timings[s->count].time);
    }
    return s->count;
}

/* Candidates that were too slow to be timed count as three times the best. */
static double measured_time(const Sample *s, const Candidate *c, bool *is_known) {
    for (const Timing *t = s->timings; t < s->timings + s->count; t++)
        if ((*is_known = t->variant == c->variant && t->way == way_of(c))) return t->time;
    return 3 * s->best;
}

/* Also gives the logarithm of the chosen candidate's time over the best. */
static double loss_of(const Sample *s, double *regret) {
    Candidate candidates[MOST_CANDIDATES];
    const int32_t count = rapt_find_candidates(&s->request, candidates);
    const Candidate *chosen = candidates;
    for (const Candidate *c = candidates; c < candidates + count; c++)
        if (c->time < chosen->time) chosen = c;
    double shares = 0, lost = 0, weights = 1e-9, errors = 0;
    for (const Candidate *c = candidates; c < candidates + count && c->time < INFINITY; c++) {
        bool is_known = false;
        const double time = measured_time(s, c, &is_known), excess = log(time / s->best);
        const double share = pow(chosen->time / c->time, sharpness),
                     weight = is_known ? exp(-2 * excess) : 0;
        if (c == chosen) *regret = excess;
        shares += share, lost += share * excess * (1 + 40 * excess);
        weights += weight, errors += weight * pow(log(c->time / time), 2);
    }
    return lost / shares + 2 * errors / weights;
}

/* With the drift of the one constant that is being changed. */
static double total_loss(size_t constant) {
    const bool backward = constant * sizeof(double) >= offsetof(Costs, mma_backward);
    double sum = 0.1 * pow(log(fitted.constants[constant] / present.constants[constant]), 2),
           regret;
    for (int32_t i = 0; i < sample_count; i++)
        if (i % 5 && (samples[i].request.gradients.d_out.dtype != 0) == backward)
            sum += log(2 + samples[i].best / 20) * loss_of(&samples[i], &regret);
    return sum;
}

static void report(const char *when) {
    for (int32_t held_out = 0; held_out < 2; held_out++) {
        double sum = 0, worst = 0, count = 0, regret = 0;
        for (int32_t i = 0; i < sample_count; i++) {
            if ((i % 5 == 0) != held_out) continue;
            loss_of(&samples[i], &regret);
            sum += regret, worst = fmax(worst, regret), count++;
        }
        fprintf(stderr, "%s, %s: choices take %.3f times the best, and %.2f at worst\n", when,
                held_out ? "held out" : "fitted", exp(sum / count), exp(worst));
    }
}

/* Those of decoding in 16 bits also pick the splits of ragged batches, which no shape has. The
 * other forward kernels are weighed against it, so their speeds of memory stay as well. So does
 * that of copying floats into parts, which an H200's times would make too cheap for an H100. */
static bool is_kept(size_t i) {
    const double *constant = &present.constants[i];
    const Costs *c = &present.costs;
    return *constant == 0 || (constant >= &c->decode[0].start && constant < &c->decode[1].start) ||
           constant == &c->combine || constant == &c->partial || constant == &c->hopper.partial ||
           constant == &c->hopper.byte || constant == &c->mma[0].byte ||
           constant == &c->direct[0].byte || constant == &c->part_byte;
}

/* Multiplies or divides one constant at a time, for as long as that helps. */
static void descend(double factor) {
    for (size_t i = 0; i < CONSTANTS; i++) {
        if (is_kept(i)) continue;
        double loss = total_loss(i), *constant = &fitted.constants[i];
        for (int32_t way = 0; way < 2; way++) {
            for (int32_t step = 0; step < 4; step++) {
                const double before = *constant;
                *constant *= way ? 1 / factor : factor;
                const double tried = total_loss(i);
                if (tried > loss - 1e-3) {
                    *constant = before;
                    break;
                }
                loss = tried;
            }
        }
    }
}

static void print_member(const char *name, size_t offset, size_t bytes) {
    const size_t effort = strstr(name, "direct") ? sizeof(Effort) / sizeof(double) : 0;
    printf(bytes == sizeof(double) ? ".%s = " : ".%s = {", name);
    for (size_t i = 0; i < bytes / sizeof(double); i++) {
        if (i) printf(i % 8 ? ", " : ",\n    ");
        if (i < 2 * effort && i % effort == 0) printf("{");
        printf("%.3g", fitted.constants[offset / sizeof(double) + i]);
        if (i < 2 * effort && i % effort == effort - 1) printf("}");
    }
    puts(bytes == sizeof(double) ? "," : "},");
}

int main(void) {
    fitted.costs = present.costs = rapt_hopper_costs;
    for (char line[LINE_BYTES]; sample_count < MOST_SHAPES && fgets(line, sizeof line, stdin);)
        sample_count += read_sample(line, &samples[sample_count]);
    report("before");
    for (int32_t round = 0; round < ROUNDS; round++) {
        sharpness = fmin(round + 1, 60);
        descend(1 + (double[]){0.4, 0.12, 0.03}[round % 3]);
    }
    report("after");
    puts("/* Written by tools/fit_costs.c. */");
#define PRINT(member) print_member(#member, offsetof(Costs, member), sizeof fitted.costs.member)
    PRINT(hopper), PRINT(decode[0]), PRINT(decode[1]), PRINT(mma[0]), PRINT(mma[1]);
    PRINT(combine), PRINT(partial), PRINT(many_queries), PRINT(part_byte);
    PRINT(decoded_overlay), PRINT(preparing), PRINT(biased_score), PRINT(bias_copy),
        PRINT(bias_byte);
    PRINT(direct[0]), PRINT(direct[1]), PRINT(mma_backward[0]), PRINT(mma_backward[1]);
    PRINT(direct_backward[0]), PRINT(direct_backward[1]);
    PRINT(hopper_backward[0]), PRINT(hopper_backward[1]), PRINT(hopper_backward[2]);
    PRINT(dq_accum_byte), PRINT(spilled_dq_accum_byte), PRINT(split_start), PRINT(split_byte),
        PRINT(backward_preparing), PRINT(relay), PRINT(crowding);
    return 0;
}
