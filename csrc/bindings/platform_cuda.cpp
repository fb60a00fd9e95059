#define USE_CUDA  // for torch's declaration of the current stream
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/util/shim_utils.h>

#include "bindings/platform.h"

namespace fastnorm::platform {

int32_t device_type() { return aoti_torch_device_type_cuda(); }

void* current_stream(int32_t device) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return stream;
}

void declare(const void*, int64_t, Access) {}

}  // namespace fastnorm::platform
