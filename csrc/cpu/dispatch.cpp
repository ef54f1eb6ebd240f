// What is compiled once for every CPU: the choice of kernels, and scratch memory.
#include <vector>

#include "kernels.h"

namespace icl::cpu {

extern const Kernels generic, avx2, avx512, avx512_bf16;

static std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> tables;
#ifdef ICL_X86
  bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16")) tables.push_back(&avx512_bf16);
  if (has_avx512) tables.push_back(&avx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) tables.push_back(&avx2);
#endif
  tables.push_back(&generic);
  tables.push_back(nullptr);
  return tables;
}

const Kernels* const* supported_kernels() {
  static const std::vector<const Kernels*> tables = detect();
  return tables.data();
}

float* scratch(Scratch use, size_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> buffers[3];
  std::vector<Line>& buffer = buffers[int(use)];
  if (buffer.size() * 16 <= floats) buffer = std::vector<Line>(floats / 16 + 1);
  return buffer.data()->values;
}

}  // namespace icl::cpu
