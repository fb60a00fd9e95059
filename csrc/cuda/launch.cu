#include <algorithm>

#include "cuda/launch.cuh"

namespace fastnorm::cuda {

// All of the library's kernels are compiled for the same architectures, so this one speaks for
// them.
__global__ void witness() {}

namespace {

int ask_cluster_blocks(int shared_per_block) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, witness), "describe the kernels");
  if (attributes.ptxVersion < 90) return 1;  // a newer GPU that runs an older architecture's PTX

  // For blocks that each fill a multiprocessor. A partition of a GPU may have too few of those.
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(kMostClusterBlocks);
  config.blockDim = dim3(kBlockThreads);
  config.dynamicSmemBytes = shared_per_block;
  int blocks = 1;
  if (cudaFuncSetAttribute(witness, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           shared_per_block) != cudaSuccess ||
      cudaOccupancyMaxPotentialClusterSize(&blocks, witness, &config) != cudaSuccess) {
    cudaGetLastError();
    return 1;
  }
  return std::clamp(blocks, 1, kMostClusterBlocks);
}

}  // namespace

int cluster_blocks(int device, int shared_per_block) {
  int launches = 0;
  check(cudaDeviceGetAttribute(&launches, cudaDevAttrClusterLaunch, device), "describe the device");
  if (!launches) return 1;
  thread_local int known_device = -1, known_blocks = 1;
  if (known_device != device || device < 0) {  // the emulated device has no number, and changes
    known_blocks = ask_cluster_blocks(shared_per_block);
    known_device = device;
  }
  return known_blocks;
}

}  // namespace fastnorm::cuda
