// What the library is told about the processor when it is loaded.
#pragma once

namespace fastnorm::cpu {

// Whether AVX-512 BF16 may be used.
__attribute__((visibility("hidden"))) extern bool converts_to_bfloat16;

}  // namespace fastnorm::cpu
