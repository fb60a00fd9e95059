// The CUDA backend's entry points.
#include "cuda/family.cuh"

namespace fastnorm {

void run(const ChannelForward& call, Runtime& runtime) {
  call.problem.layout == Layout::planar ? cuda::run_planar(call, runtime)
                                        : cuda::run_interleaved(call, runtime);
}

void run(const ChannelBackward& call, Runtime& runtime) {
  call.problem.layout == Layout::planar ? cuda::run_planar(call, runtime)
                                        : cuda::run_interleaved(call, runtime);
}

}  // namespace fastnorm
