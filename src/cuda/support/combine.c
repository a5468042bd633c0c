#include "cuda/support/combine.h"

#include "cuda/runtime/launch.h"

Partials rapt_take_partials(Arena *arena, int64_t count, int32_t rows, int32_t width,
                            bool stores_tiles) {
    Partials partials = {stores_tiles ? arena_take(arena, count * (int64_t)sizeof(DecodeTile))
                                      : NULL};
    partials.totals = arena_take(arena, count * rows * (int64_t)sizeof(FloatPair));
    partials.values =
        arena_take(arena, count * rows * ceil_div(width, 4) * (int64_t)sizeof(FloatQuad));
    return partials;
}

void rapt_bind_partials(const Run *run, Partials *partials) {
    BIND(run, partials->tiles);
    BIND(run, partials->totals);
    BIND(run, partials->values);
}

rapt_status rapt_run_decode_tiles(void *argument, const Launch *launch, const Run *run) {
    DecodeParams *params = argument;
    rapt_bind_problem(run, &params->problem);
    rapt_bind_partials(run, &params->partials);
    return launch_bound(launch, run, params);
}

void rapt_add_combine(Plan *plan, const DecodeParams *params, int64_t count) {
    DecodeParams own = *params;
    if (own.problem.v_width > 256 && own.partials.tiles) own.combine_shift = 2;
    const int64_t blocks = count << own.combine_shift;
    rapt_add_launch(plan,
                    own.partials.tiles || has_even_tiles(&own)
                        ? LAUNCH(combine, rapt_run_decode_tiles, blocks, COMBINE_THREADS)
                        : LAUNCH(combine_ragged, rapt_run_decode_tiles, blocks, COMBINE_THREADS,
                                 KEPT_DEMANDS * sizeof(Demand)),
                    &own, sizeof own);
}
