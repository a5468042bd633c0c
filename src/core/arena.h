/* Carves a workspace into aligned parts. The same code that lays a workspace out also measures
 * it, when given an arena with no memory. */
#pragma once

#include "core/device.h"

typedef struct Arena {
    char *memory;
    uint64_t used;
} Arena;

static inline void *arena_take(Arena *arena, int64_t bytes) {
    void *part = arena->memory ? arena->memory + arena->used : NULL;
    arena->used += round_up(bytes, WORKSPACE_ALIGNMENT);
    return part;
}
