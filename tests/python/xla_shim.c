/* Compiles only if binding/xla_abi.h agrees with the header that jaxlib ships. It also lets XLA's
 * CPU runtime call the GPU's handler, for the emulator. */
#include "xla/ffi/api/c_api.h"
#include "xla_abi.h"
#include <assert.h>
#include <pthread.h>

#define SAME(ours, field, theirs, their_field)                                      \
    static_assert(offsetof(ours, field) == offsetof(theirs, their_field) &&         \
                      sizeof((ours *)0)->field == sizeof((theirs *)0)->their_field, \
                  #ours "." #field)
#define EQUAL(ours, theirs) static_assert((int)(ours) == (int)(theirs), #ours)

EQUAL(0, XLA_FFI_API_MAJOR);
EQUAL(XLA_BOOL, XLA_FFI_DataType_PRED);
EQUAL(XLA_INT32, XLA_FFI_DataType_S32);
EQUAL(XLA_INT64, XLA_FFI_DataType_S64);
EQUAL(XLA_UINT32, XLA_FFI_DataType_U32);
EQUAL(XLA_FLOAT16, XLA_FFI_DataType_F16);
EQUAL(XLA_FLOAT32, XLA_FFI_DataType_F32);
EQUAL(XLA_FLOAT64, XLA_FFI_DataType_F64);
EQUAL(XLA_BFLOAT16, XLA_FFI_DataType_BF16);
EQUAL(XLA_ARRAY, XLA_FFI_AttrType_ARRAY);
EQUAL(XLA_SCALAR, XLA_FFI_AttrType_SCALAR);
EQUAL(XLA_INVALID_ARGUMENT, XLA_FFI_Error_Code_INVALID_ARGUMENT);
EQUAL(XLA_OUT_OF_MEMORY, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
EQUAL(XLA_UNIMPLEMENTED, XLA_FFI_Error_Code_UNIMPLEMENTED);
EQUAL(XLA_INTERNAL, XLA_FFI_Error_Code_INTERNAL);
EQUAL(XLA_ASKS_FOR_METADATA, XLA_FFI_Extension_Metadata);
EQUAL(XLA_MAY_CAPTURE, XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);
EQUAL(sizeof(XlaVersion), sizeof(XLA_FFI_Api_Version));
EQUAL(sizeof(XlaFailure), sizeof(XLA_FFI_Error_Create_Args));
EQUAL(sizeof(XlaQuestion), sizeof(XLA_FFI_Stream_Get_Args));
EQUAL(sizeof(XlaQuestion), sizeof(XLA_FFI_DeviceOrdinal_Get_Args));

SAME(XlaExtension, kind, XLA_FFI_Metadata_Extension, extension_base.type);
SAME(XlaExtension, metadata, XLA_FFI_Metadata_Extension, metadata);
SAME(XlaVersion, major, XLA_FFI_Api_Version, major_version);
SAME(XlaVersion, minor, XLA_FFI_Api_Version, minor_version);
SAME(XlaMetadata, version, XLA_FFI_Metadata, api_version);
SAME(XlaMetadata, traits, XLA_FFI_Metadata, traits);
SAME(XlaFailure, message, XLA_FFI_Error_Create_Args, message);
SAME(XlaFailure, code, XLA_FFI_Error_Create_Args, errc);
SAME(XlaQuestion, context, XLA_FFI_Stream_Get_Args, ctx);
SAME(XlaQuestion, stream, XLA_FFI_Stream_Get_Args, stream);
SAME(XlaQuestion, context, XLA_FFI_DeviceOrdinal_Get_Args, ctx);
SAME(XlaQuestion, device_index, XLA_FFI_DeviceOrdinal_Get_Args, device_ordinal);
SAME(XlaRuntime, version, XLA_FFI_Api, api_version);
SAME(XlaRuntime, make_error, XLA_FFI_Api, XLA_FFI_Error_Create);
SAME(XlaRuntime, ask_stream, XLA_FFI_Api, XLA_FFI_Stream_Get);
SAME(XlaRuntime, ask_device_index, XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get);
SAME(XlaBuffer, dtype, XLA_FFI_Buffer, dtype);
SAME(XlaBuffer, data, XLA_FFI_Buffer, data);
SAME(XlaBuffer, rank, XLA_FFI_Buffer, rank);
SAME(XlaBuffer, shape, XLA_FFI_Buffer, dims);
SAME(XlaName, text, XLA_FFI_ByteSpan, ptr);
SAME(XlaName, length, XLA_FFI_ByteSpan, len);
SAME(XlaScalar, dtype, XLA_FFI_Scalar, dtype);
SAME(XlaScalar, value, XLA_FFI_Scalar, value);
SAME(XlaArray, dtype, XLA_FFI_Array, dtype);
SAME(XlaArray, count, XLA_FFI_Array, size);
SAME(XlaArray, values, XLA_FFI_Array, data);
SAME(XlaCall, head.extension, XLA_FFI_CallFrame, extension_start);
SAME(XlaCall, runtime, XLA_FFI_CallFrame, api);
SAME(XlaCall, context, XLA_FFI_CallFrame, ctx);
SAME(XlaCall, inputs.count, XLA_FFI_CallFrame, args.size);
SAME(XlaCall, inputs.each, XLA_FFI_CallFrame, args.args);
SAME(XlaCall, results.count, XLA_FFI_CallFrame, rets.size);
SAME(XlaCall, results.each, XLA_FFI_CallFrame, rets.rets);
SAME(XlaCall, attributes.count, XLA_FFI_CallFrame, attrs.size);
SAME(XlaCall, attributes.kinds, XLA_FFI_CallFrame, attrs.types);
SAME(XlaCall, attributes.names, XLA_FFI_CallFrame, attrs.names);
SAME(XlaCall, attributes.values, XLA_FFI_CallFrame, attrs.attrs);

XLA_FFI_Handler *gpu_handler;
int32_t gpu_index;

static XLA_FFI_Error *give_stream(XLA_FFI_Stream_Get_Args *question) {
    question->stream = NULL;
    return NULL;
}

static XLA_FFI_Error *give_index(XLA_FFI_DeviceOrdinal_Get_Args *question) {
    question->device_ordinal = gpu_index;
    return NULL;
}

XLA_FFI_Error *as_if_on_gpu(XLA_FFI_CallFrame *given) {
    if (!given->api) return gpu_handler(given);
    XLA_FFI_CallFrame frame = *given;
    XLA_FFI_Api api = *given->api;
    api.XLA_FFI_Stream_Get = give_stream;
    api.XLA_FFI_DeviceOrdinal_Get = give_index;
    frame.api = &api;
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* the emulator serves one thread */
    pthread_mutex_lock(&lock);
    XLA_FFI_Error *error = gpu_handler(&frame);
    pthread_mutex_unlock(&lock);
    return error;
}
