/* A layer's projection on the CPU, compiled once for each instruction set. Tokens are the panels.
 */
#include "cpu/job.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/rows.h"
#include <assert.h>

enum { DEPTH = 192, PITCH = DEPTH + 16, PANELS = PROJECTION_ROWS / PANEL };

typedef struct Scratch {
    Line sums[PANELS][PROJECTION_OUTPUTS + MAX_GROUP], inputs[DEPTH];
    float weights[PROJECTION_OUTPUTS + MAX_GROUP][PITCH], dense[PANEL][PITCH], bias[PITCH];
} Scratch;

static_assert(sizeof(Scratch) <= PROJECTION_SCRATCH_BYTES, "");

static int64_t token_index(const Projection *p, const View *view, int64_t token, int32_t column) {
    return view_index(view, token / p->rows, 0, token % p->rows, column);
}

static void project_item(const Projection *p, Scratch *s, int64_t first_token,
                         int32_t first_output) {
    const int32_t tokens =
        (int32_t)min_i64(PROJECTION_ROWS, (int64_t)p->batch * p->rows - first_token);
    const int32_t outputs = min_i32(PROJECTION_OUTPUTS, p->outputs - first_output);
    Line ones;
    for (int32_t v = 0; v < PANEL_VECTORS; v++)
        ones[v] = splat(1);
    for (int64_t first = 0; first < p->inputs; first += DEPTH) {
        const int32_t depth = (int32_t)min_i64(DEPTH, p->inputs - first);
        for (int32_t i = 0; i < outputs; i++)
            read_row(s->weights[i], &p->weight,
                     view_index(&p->weight, 0, 0, first_output + i, first), depth);
        for (int32_t token = 0; token < tokens; token += PANEL) {
            const int32_t rows = min_i32(PANEL, tokens - token);
            for (int32_t i = 0; i < rows; i++)
                read_row(s->dense[i], &p->x,
                         token_index(p, &p->x, first_token + token + i, (int32_t)first), depth);
            transpose((float *)s->inputs, PANEL, s->dense[0], PITCH, rows, depth);
            multiply(&(Product){s->sums[token / PANEL], s->inputs, s->weights[0], PITCH, 1, outputs,
                                depth, (rows + LANES - 1) / LANES, first ? ones : NULL});
        }
    }
    if (p->bias.dtype) read_row(s->bias, &p->bias, first_output * p->bias.stride[COLUMN], outputs);
    for (int32_t token = 0; token < tokens; token += PANEL) {
        const int32_t rows = min_i32(PANEL, tokens - token);
        transpose(s->dense[0], PITCH, (const float *)s->sums[token / PANEL], PANEL, outputs, rows);
        for (int32_t i = 0; i < rows; i++) {
            for (int32_t column = 0; p->bias.dtype && column < outputs; column += LANES)
                store(s->dense[i] + column, load(s->dense[i] + column) + load(s->bias + column));
            write_row(&p->y, token_index(p, &p->y, first_token + token + i, first_output),
                      s->dense[i], outputs);
        }
    }
}

void KERNELS(project)(void *argument, int32_t worker) {
    ProjectionJob *job = argument;
    Scratch *scratch = (Scratch *)(job->scratch + (int64_t)worker * PROJECTION_SCRATCH_BYTES);
    const int64_t across = ceil_div(job->projection->outputs, PROJECTION_OUTPUTS);
    for (int64_t item; (item = job->next_item++) < job->items;)
        project_item(job->projection, scratch, item / across * PROJECTION_ROWS,
                     (int32_t)(item % across) * PROJECTION_OUTPUTS);
}
