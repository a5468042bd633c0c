/* The parts of XLA's foreign function interface, version 0, that the handlers use. Its structs only
 * grow at their end. tests/python/xla_shim.c holds these against the header that jaxlib ships. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { XLA_BOOL = 1, XLA_INT32 = 4, XLA_INT64 = 5, XLA_UINT32 = 8, XLA_FLOAT16 = 10 };
enum { XLA_FLOAT32 = 11, XLA_FLOAT64 = 12, XLA_BFLOAT16 = 16 };
enum { XLA_ARRAY = 1, XLA_SCALAR = 3 };
enum { XLA_INVALID_ARGUMENT = 3, XLA_OUT_OF_MEMORY = 8, XLA_UNIMPLEMENTED = 12, XLA_INTERNAL = 13 };
enum { XLA_ASKS_FOR_METADATA = 1, XLA_MAY_CAPTURE = 1 };

typedef struct XlaError XlaError;

typedef struct XlaExtension {
    size_t size;
    int32_t kind;
    void *next;
    struct XlaMetadata *metadata; /* with XLA_ASKS_FOR_METADATA */
} XlaExtension;

typedef struct XlaHead {
    size_t size;
    const XlaExtension *extension;
} XlaHead;

typedef struct XlaVersion {
    XlaHead head;
    int32_t major, minor;
} XlaVersion;

typedef struct XlaMetadata {
    size_t size;
    XlaVersion version;
    uint32_t traits;
} XlaMetadata;

typedef struct XlaFailure {
    XlaHead head;
    const char *message;
    int32_t code;
} XlaFailure;

typedef struct XlaQuestion {
    XlaHead head;
    void *context;
    union {
        void *stream;
        int32_t device_index;
    };
} XlaQuestion;

typedef struct XlaRuntime {
    XlaHead head;
    XlaVersion version;
    const void *unused_1;
    XlaError *(*make_error)(XlaFailure *);
    const void *unused_3[3];
    XlaError *(*ask_stream)(XlaQuestion *);
    const void *unused_12[12];
    XlaError *(*ask_device_index)(XlaQuestion *);
} XlaRuntime;

/* Dense, with the last dimension innermost. */
typedef struct XlaBuffer {
    XlaHead head;
    int32_t dtype;
    void *data;
    int64_t rank;
    const int64_t *shape;
} XlaBuffer;

typedef struct XlaBuffers {
    XlaHead head;
    int64_t count;
    const void *unused;
    const XlaBuffer *const *each;
} XlaBuffers;

typedef struct XlaName {
    const char *text; /* not terminated */
    size_t length;
} XlaName;

typedef struct XlaScalar {
    int32_t dtype;
    const void *value;
} XlaScalar;

typedef struct XlaArray {
    int32_t dtype;
    size_t count;
    const void *values;
} XlaArray;

typedef struct XlaAttributes {
    XlaHead head;
    int64_t count;
    const int32_t *kinds;
    const XlaName *const *names;
    const void *const *values;
} XlaAttributes;

typedef struct XlaCall {
    XlaHead head;
    const XlaRuntime *runtime;
    void *context;
    int32_t stage;
    XlaBuffers inputs, results;
    XlaAttributes attributes;
} XlaCall;
