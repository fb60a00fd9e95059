// Tells Python which of the kernel libraries this processor can run. It is a library of its own,
// compiled for the baseline, because merely loading another may execute its instructions.
#if defined(__x86_64__)
#include <cpuid.h>
#endif

// The index into baseline, avx2, avx512f, avx512.
extern "C" __attribute__((visibility("default"))) int fastnorm_cpu_level() {
#if defined(__x86_64__)
  // The compiler's tests include the operating system's support for the wider registers.
  __builtin_cpu_init();
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !f16c) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq")) {
    return 1;
  }
  return __builtin_cpu_supports("avx512bf16") ? 3 : 2;
#else
  return 0;
#endif
}
