#include "cpu/processor.h"

bool fastnorm::cpu::converts_to_bfloat16 = false;

extern "C" __attribute__((visibility("default"))) void fastnorm_use_avx512_bf16() {
  fastnorm::cpu::converts_to_bfloat16 = true;
}
