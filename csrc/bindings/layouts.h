// Strides. fastnorm/_ops/schemas.py follows these rules for tensors without data.
#pragma once

#include "bindings/call.h"

namespace fastnorm::bindings {

// Whether the strides agree wherever they matter, that is, in dimensions longer than 1.
bool has_strides(const Tensor& tensor, Sizes strides);

std::vector<int64_t> contiguous_strides(Sizes sizes);

// Whether channels are closer together in memory than any positions are.
bool channels_innermost(const Tensor& x);

// The tensor's own strides if it is contiguous or channels-last, or else those of the nearer one.
std::vector<int64_t> dense_channel_strides(const Tensor& x);

}  // namespace fastnorm::bindings
