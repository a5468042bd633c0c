/* The handlers that XLA calls for rapt.jax. They run either pass, without the GIL.
 *
 * Each attribute is named after a field of rapt_attention_args or rapt_gradient_args. An option's
 * is a 64-bit scalar. A tensor's is two int64: its buffer's number, counting inputs and then
 * results, and its first extent, up to which a buffer's extent of 1 is repeated. Tensors are
 * token-major. The last result is a GPU's workspace. */
#pragma once

#include "xla_abi.h"

XlaError *xla_on_cpu(const XlaCall *call);
XlaError *xla_on_cuda(const XlaCall *call);
