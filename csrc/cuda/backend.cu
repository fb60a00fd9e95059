// The CUDA backend's entry points.
#include "cuda/family.cuh"
#include "cuda/layer.cuh"

namespace fastnorm {

void run(const ChannelForward& call, Runtime& runtime) {
  call.problem.layout == Layout::planar ? cuda::run_planar(call, runtime)
                                        : cuda::run_interleaved(call, runtime);
}

void run(const ChannelBackward& call, Runtime& runtime) {
  call.problem.layout == Layout::planar ? cuda::run_planar(call, runtime)
                                        : cuda::run_interleaved(call, runtime);
}

void run(const LayerForward& call, Runtime& runtime) {
  call.problem.inner == 1 ? cuda::run_rows(call, runtime) : cuda::run_columns(call, runtime);
}

void run(const LayerBackward& call, Runtime& runtime) {
  call.problem.inner == 1 ? cuda::run_rows(call, runtime) : cuda::run_columns(call, runtime);
}

}  // namespace fastnorm
