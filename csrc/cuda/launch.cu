#include "cuda/launch.cuh"

namespace fastnorm::cuda {

// All of the library's kernels are compiled for the same architectures, so this one speaks for
// them.
__global__ void witness() {}

bool has_clusters(int device) {
  int launches = 0;
  check(cudaDeviceGetAttribute(&launches, cudaDevAttrClusterLaunch, device), "describe the device");
  if (!launches) return false;
  thread_local int known_device = -1;
  thread_local bool compiled_with_them = false;
  if (known_device != device || device < 0) {  // the emulated device has no number, and changes
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, witness), "describe the kernels");
    compiled_with_them = attributes.ptxVersion >= 90;
    known_device = device;
  }
  return compiled_with_them;
}

}  // namespace fastnorm::cuda
