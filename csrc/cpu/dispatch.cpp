// What is compiled once for every CPU: the choice of kernels, the number of threads, and scratch memory.
#include <cstdlib>
#include <cstring>
#include <vector>
#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef ICL_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "kernels.h"

namespace icl::cpu {

extern const Kernels generic, avx2, avx512, avx512_bf16, avx512_amx;

#ifdef ICL_AMX
// Linux lets a process use the matrix registers only once it has asked.
static bool amx_is_granted() {
  constexpr unsigned kBfloat16AndTiles = 1 << 22 | 1 << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBfloat16AndTiles) == kBfloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

static std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> tables;
#ifdef ICL_X86
  const char* limit = getenv("ATEN_CPU_CAPABILITY");  // torch's, so that one setting holds both to AVX2
  bool has_avx512 = !(limit && !strcmp(limit, "avx2")) && __builtin_cpu_supports("avx512f") &&
                    __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  bool has_bfloat16 = has_avx512 && __builtin_cpu_supports("avx512bf16");
#ifdef ICL_AMX
  if (has_bfloat16 && amx_is_granted()) tables.push_back(&avx512_amx);
#endif
  if (has_bfloat16) tables.push_back(&avx512_bf16);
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

#ifdef _OPENMP
ThreadLimit::ThreadLimit(int most) {
  if (!most || most >= omp_get_max_threads()) return;
  before_ = omp_get_max_threads();
  omp_set_num_threads(most);
}
ThreadLimit::~ThreadLimit() {
  if (before_) omp_set_num_threads(before_);
}
#else
ThreadLimit::ThreadLimit(int) {}
ThreadLimit::~ThreadLimit() {}
#endif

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
