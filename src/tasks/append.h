/* rapt_cache_append. A row is a token, and also one sequence's new length. Its lanes share the
 * heads of K, V and Q in pieces of 8 columns. The including file defines TASK_LANES, and `Real` for
 * the arithmetic. */
#pragma once

#include "core/task.h"
#include <stdalign.h>

#ifdef __CUDACC__
#define EACH_OF_PIECE(i) _Pragma("unroll") for (int32_t i = 0; (i) < PIECE; (i)++)
#else
#define EACH_OF_PIECE(i) for (int32_t i = 0; (i) < PIECE; (i)++)
#endif

enum { PIECE = 8, HEAD_LANES = TASK_LANES < 16 ? TASK_LANES : 16 };

/* Pieces that move in one access. */
typedef struct Halves {
    alignas(16) uint16_t at[PIECE];
} Halves;

typedef struct Bytes {
    alignas(8) uint8_t at[PIECE];
} Bytes;

/* Part of a head's row. Columns from `count` on do not exist. */
typedef struct Piece {
    const View *view;
    int64_t index;
    int32_t count;
} Piece;

/* NULL unless it is whole, dense and aligned, with elements of this size. */
SHARED_INLINE void *packed_piece(Piece piece, int32_t bytes) {
    char *start = (char *)piece.view->data + piece.index * bytes;
    return dtype_bytes(piece.view->dtype) == bytes && piece.count >= PIECE &&
                   piece.view->stride[COLUMN] == 1 &&
                   (uintptr_t)start % (PIECE * (uint32_t)bytes) == 0
               ? start
               : NULL;
}

SHARED_INLINE Real load_real(const View *view, int64_t index) {
    return sizeof(Real) == sizeof(float) ? load_float(view, index) : (Real)load_double(view, index);
}

SHARED_INLINE void load_piece(Real *x, Piece from) {
    const Halves *source = (const Halves *)packed_piece(from, 2);
    if (!source) {
        EACH_OF_PIECE (i)
            x[i] = i < from.count ? load_real(from.view, from.index + i * from.view->stride[COLUMN])
                                  : 0;
        return;
    }
    const Halves packed = *source;
    if (from.view->dtype == RAPT_BFLOAT16)
        EACH_OF_PIECE (i)
            x[i] = float_from_bf16(packed.at[i]);
    else
        EACH_OF_PIECE (i)
            x[i] = float_from_f16(packed.at[i]);
}

SHARED_INLINE void store_piece(Piece to, const Real *x) {
    Halves packed, *halves = (Halves *)packed_piece(to, 2);
    if (halves) {
        if (to.view->dtype == RAPT_BFLOAT16)
            EACH_OF_PIECE (i)
                packed.at[i] = bf16_from_float((float)x[i]);
        else
            EACH_OF_PIECE (i)
                packed.at[i] = f16_from_float((float)x[i]);
        *halves = packed;
        return;
    }
    Bytes *bytes = (Bytes *)packed_piece(to, 1);
    if (bytes) {
        Bytes rounded;
        EACH_OF_PIECE (i)
            rounded.at[i] = e4m3_from_float((float)x[i]);
        *bytes = rounded;
        return;
    }
    EACH_OF_PIECE (i)
        if (i < to.count) store_double(to.view, to.index + i * to.view->stride[COLUMN], x[i]);
}

/* The rotation of the piece at `column`, which is the same for every head. */
typedef struct Rotation {
    int32_t column;
    Real cos[PIECE], sin[PIECE]; /* negated for the first of a pair */
} Rotation;

SHARED_INLINE void find_rotation(Rotation *r, const Append *a, int64_t position, int32_t column) {
    r->column = column;
    EACH_OF_PIECE (i) {
        const int32_t own = min_i32(column + i, 2 * a->pairs - 1);
        const bool second = a->interleaved ? own % 2 : own >= a->pairs;
        const int32_t pair = a->interleaved ? own / 2 : own - second * a->pairs;
        const Real sin = load_real(&a->sin, view_index(&a->sin, position, pair, 0, 0));
        r->cos[i] = load_real(&a->cos, view_index(&a->cos, position, pair, 0, 0));
        r->sin[i] = second ? sin : -sin;
    }
}

SHARED_INLINE void rotate_piece(Real *x, const Append *a, const Rotation *r, Piece from) {
    const int32_t rotated = 2 * a->pairs - r->column;
    const int64_t to_partner = a->pairs * from.view->stride[COLUMN];
    Real partners[PIECE];
    if (a->interleaved) {
        EACH_OF_PIECE (i)
            partners[i] = x[i ^ 1];
    } else if (a->pairs % PIECE == 0) {
        from.index += r->column < a->pairs ? to_partner : -to_partner;
        from.count = PIECE;
        load_piece(partners, from);
    } else {
        EACH_OF_PIECE (i)
            partners[i] =
                i >= rotated ? 0
                             : load_real(from.view,
                                         from.index + i * from.view->stride[COLUMN] +
                                             (r->column + i < a->pairs ? to_partner : -to_partner));
    }
    EACH_OF_PIECE (i)
        if (i < rotated) x[i] = x[i] * r->cos[i] + partners[i] * r->sin[i];
}

/* Returns false unless the bits can be copied as they are. */
SHARED_INLINE bool copy_piece(Piece to, Piece from) {
    if (to.view->dtype != from.view->dtype) return false;
    Halves *destination = (Halves *)packed_piece(to, 2);
    const Halves *source = (const Halves *)packed_piece(from, 2);
    if (destination && source) *destination = *source;
    return destination && source;
}

/* The heads of K, V and Q are numbered in that order. */
SHARED_INLINE void append_head(const Append *a, const Token *t, KeyPlace place, int32_t number,
                               int32_t first_column, Rotation *rotation) {
    const Problem *p = &a->cache;
    const bool is_k = number < p->kv_heads, is_q = number >= 2 * p->kv_heads, is_v = !is_k && !is_q;
    const int32_t head = number - (is_q ? 2 : is_v) * p->kv_heads, batch = t->sequence.q_batch;
    const int32_t width = is_v ? p->v_width : p->qk_width, rotated = is_v ? 0 : 2 * a->pairs;
    const View *source = is_k ? &a->k : is_v ? &a->v : &p->q;
    const View *destination = is_k ? &p->k : is_v ? &p->v : &p->out;
    const bool is_known = has_position(a, t);
    if (is_q) place.batch = batch, place.row = t->row;
    for (int32_t column = first_column; column < width; column += HEAD_LANES * PIECE) {
        const Piece from = {source, view_index(source, batch, head, t->row, column),
                            width - column};
        const Piece to = {destination,
                          view_index(destination, place.batch, head, place.row, column),
                          width - column};
        if (is_known && column >= rotated && copy_piece(to, from)) continue;
        Real x[PIECE] = {0};
        if (is_known) load_piece(x, from);
        if (is_known && column < rotated) {
            if (rotation->column != column) find_rotation(rotation, a, t->position, column);
            rotate_piece(x, a, rotation, from);
        }
        if (destination->dtype == RAPT_FLOAT8_E4M3) {
            const Real scale =
                cache_scale(p, is_k ? &p->k_scale : &p->v_scale, t->sequence_index, head);
            EACH_OF_PIECE (i)
                x[i] /= scale;
        }
        store_piece(to, x);
    }
}

SHARED_INLINE void append_row(const Append *a, int64_t number, int32_t lane) {
    const Problem *p = &a->cache;
    if (number < p->sequences && lane == TASK_LANES - 1) store_new_length(a, (int32_t)number);
    if (number >= token_numbers(p)) return;
    const Token token = find_token(a, number);
    if (token.row < 0) return;
    const KeyPlace place = place_token(a, &token);
    const bool is_stored = place.batch >= 0 && has_position(a, &token);
    Rotation rotation = {.column = -1};
    for (int32_t head = (is_stored ? 0 : 2 * p->kv_heads) + lane / HEAD_LANES;
         head < 2 * p->kv_heads + p->heads; head += TASK_LANES / HEAD_LANES)
        append_head(a, &token, place, head, lane % HEAD_LANES * PIECE, &rotation);
}
