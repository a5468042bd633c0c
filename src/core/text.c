#include "core/text.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char last_error[512];

const char *rapt_last_error(void) { return last_error; }

void rapt_set_error(const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)vsnprintf(last_error, sizeof last_error, format, values);
    va_end(values);
}

void rapt_append(Text *text, const char *format, ...) {
    if (text->length >= text->capacity) return;
    va_list values;
    va_start(values, format);
    int added = vsnprintf(text->data + text->length, text->capacity - text->length, format, values);
    va_end(values);
    if (added > 0) text->length += (size_t)added;
}
