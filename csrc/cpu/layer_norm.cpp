// The CPU backend's entry points for layer and RMS norm.
#include "cpu/layer.h"

namespace fastnorm {

void run(const LayerForward& call, Runtime& runtime) {
  call.problem.inner == 1 ? cpu::run_rows(call, runtime) : cpu::run_columns(call, runtime);
}

void run(const LayerBackward& call, Runtime& runtime) {
  call.problem.inner == 1 ? cpu::run_rows(call, runtime) : cpu::run_columns(call, runtime);
}

}  // namespace fastnorm
