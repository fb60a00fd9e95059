// With launch.cu, the only calls into the CUDA runtime: device properties and the launch itself.
#pragma once

#include <cuda_runtime.h>

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#include "core/runtime.h"
#include "cuda/plan.h"

namespace fastnorm::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or torch would report this error again, at some unrelated call
  throw std::runtime_error(std::string("fastnorm: CUDA failed to ") + action + ": " +
                           cudaGetErrorString(status));
}

// The most blocks that a cluster of our kernels can have on the current device; 1 if it has none.
int cluster_blocks(int device, int shared_per_block);

class Launcher {
 public:
  explicit Launcher(const Runtime& runtime) : stream_(static_cast<cudaStream_t>(runtime.stream())) {
    const auto query = [&](int& value, cudaDeviceAttr attribute) {
      check(cudaDeviceGetAttribute(&value, attribute, runtime.device()), "describe the device");
    };
    query(device_.multiprocessors, cudaDevAttrMultiProcessorCount);
    query(device_.shared_per_multiprocessor, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    query(device_.shared_per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin);
    // See cuda_plan in fastnorm/_native.py.
    const char* const asked = std::getenv("_FASTNORM_CUDA_PLAN");
    device_.always_splits = asked && std::strcmp(asked, "split") == 0;
    device_.cluster_blocks = asked ? 1 : cluster_blocks(runtime.device(), device_.shared_per_block);
  }

  const Device& device() const { return device_; }

  template <class... Parameters, class... Arguments>
  void operator()(void (*kernel)(Parameters...), const Grid& grid,
                  const Arguments&... arguments) const {
    if (grid.blocks > INT32_MAX) throw std::runtime_error("fastnorm: too many blocks for one grid");
    if (grid.shared_bytes > kSharedWithoutOptIn) {
      // Always the device's maximum: the attribute is global, and other threads launch too.
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 device_.shared_per_block),
            "allow more shared memory");
    }
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = stream_;
    cudaLaunchAttribute cluster = {};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim.x = grid.cluster;
    cluster.val.clusterDim.y = cluster.val.clusterDim.z = 1;
    config.attrs = &cluster;
    config.numAttrs = grid.cluster > 1;
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
  }

 private:
  cudaStream_t stream_;
  Device device_;
};

}  // namespace fastnorm::cuda
