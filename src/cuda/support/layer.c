/* The layer on a GPU. */

#include "cuda/runtime/blas.h"
#include "cuda/runtime/launch.h"
#include "cuda/support/params.h"

/* Beyond this many multiply-adds for a batch entry, one block takes longer than five launches. */
enum { MOST_SMALL_WORK = 1 << 18, MOST_SMALL_FLOATS = 24 << 10 };

static int64_t floats_in(int64_t rows, int64_t columns) { return rows * (columns | 1); }

/* Returns the floats of shared memory. */
static int64_t lay_out(const Layer *layer, SmallLayerParams *params) {
    const Problem *p = &layer->problem;
    const Projection *linear = layer->projections;
    *params = (SmallLayerParams){.out = linear[INTO_OUT].y,
                                 .mask = p->mask,
                                 .bias = p->bias,
                                 .heads = p->heads,
                                 .width = p->qk_width,
                                 .left = p->left,
                                 .right = p->right,
                                 .shift = p->bottom_right ? p->k_len - p->q_len : 0,
                                 .scale = (float)p->scale};
    for (int32_t i = 0; i < PROJECTIONS; i++) {
        if (i != INTO_OUT)
            params->staged[STAGED_INPUTS + i] =
                (Staged){linear[i].x, linear[i].rows, linear[i].inputs};
        params->staged[STAGED_WEIGHTS + i] =
            (Staged){linear[i].weight, linear[i].outputs, linear[i].inputs};
        params->staged[STAGED_BIASES + i] = (Staged){linear[i].bias, 1, linear[i].outputs};
    }
    int64_t used = 0;
    for (Staged *staged = params->staged; staged < params->staged + STAGED_COUNT; staged++) {
        staged->offset = (int32_t)used;
        used += floats_in(staged->rows, staged->columns);
    }
    for (int32_t i = INTO_Q; i <= INTO_V; i++) {
        params->projected[i] = (int32_t)used;
        used += floats_in(linear[i].rows, linear[i].outputs);
    }
    params->scores = (int32_t)used;
    return used + floats_in((int64_t)p->heads * p->q_len, p->k_len);
}

static bool is_small(const Layer *layer) {
    const Problem *p = &layer->problem;
    const uint32_t served =
        FEATURE_BOUNDS | FEATURE_MASK | FEATURE_BIAS | FEATURE_ANY_SCALE | FEATURE_PRECISE;
    if (p->q.dtype == RAPT_FLOAT64 || p->lse.dtype || p->features & ~served) return false;
    double work = 2.0 * p->q_len * p->k_len * p->heads * p->qk_width;
    for (const Projection *linear = layer->projections; linear < layer->projections + PROJECTIONS;
         linear++) {
        if (!linear->batch || !linear->rows || !linear->inputs || !linear->outputs) return false;
        work += (double)linear->rows * linear->inputs * linear->outputs;
    }
    SmallLayerParams params;
    return work <= MOST_SMALL_WORK && lay_out(layer, &params) <= MOST_SMALL_FLOATS;
}

static rapt_status run_whole(const Layer *layer, const Device *device, void *stream) {
    SmallLayerParams params;
    const int32_t bytes = (int32_t)(lay_out(layer, &params) * sizeof(float));
    return rapt_launch(device, stream,
                       &LAUNCH(small_layer, NULL, layer->problem.batch, SMALL_LAYER_THREADS, bytes),
                       &params);
}

static uint64_t workspace(const Device *device) { return BLAS_WORKSPACE_BYTES; }

const LayerBackend rapt_gpu_layers = {is_small, run_whole, workspace, rapt_blas_project};
