/* Sentences for people: errors and explanations. */
#pragma once

#include "rapt.h"

/* A string that grows in a fixed buffer, and is cut off at its end. */
typedef struct Text {
    char *data;
    size_t capacity, length;
} Text;

__attribute__((format(printf, 2, 3))) void rapt_append(Text *text, const char *format, ...);

/* Sets the sentence that rapt_last_error() returns. */
__attribute__((format(printf, 1, 2))) void rapt_set_error(const char *format, ...);

#define FAIL(status, ...) (rapt_set_error(__VA_ARGS__), (status))
#define INVALID(...) FAIL(RAPT_INVALID_ARGUMENT, __VA_ARGS__)

#define TRY(call)                               \
    do {                                        \
        rapt_status status_ = (call);           \
        if (status_ != RAPT_OK) return status_; \
    } while (0)
