// What is compiled once for every CPU: the choice of kernels, the number of threads, and scratch memory.
#include <cstdlib>
#include <cstring>
#include <vector>
#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef ICL_X86
#include <cpuid.h>
#endif
#ifdef ICL_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif
#ifdef ICL_ARM_DOT
#include <sys/auxv.h>
#endif

#include "integer/kernels.h"

namespace icl::cpu {

extern const Kernels generic, avx2, avx512, avx512_bf16, avx512_amx;
namespace integer {
extern const IntegerKernels generic, avx2, avx_vnni, avx512, avx512_vnni, arm_dot;
}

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

#ifdef ICL_X86
static bool is_held_to_avx2() {
  const char* limit = getenv("ATEN_CPU_CAPABILITY");  // torch's, so that one setting holds both to AVX2
  return limit && !strcmp(limit, "avx2");
}

static bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

static bool has_avx512() {
  return !is_held_to_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool has_avx_vnni() {  // clang's builtin does not know it
  unsigned eax, ebx, ecx, edx;
  return !is_held_to_avx2() && has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
}
#endif

const Kernels* const* supported_kernels() {
  static const std::vector<const Kernels*> found = [] {
    std::vector<const Kernels*> tables;
#ifdef ICL_X86
    bool has_bfloat16 = has_avx512() && __builtin_cpu_supports("avx512bf16");
#ifdef ICL_AMX
    if (has_bfloat16 && amx_is_granted()) tables.push_back(&avx512_amx);
#endif
    if (has_bfloat16) tables.push_back(&avx512_bf16);
    if (has_avx512()) tables.push_back(&avx512);
    if (has_avx2()) tables.push_back(&avx2);
#endif
    tables.insert(tables.end(), {&generic, nullptr});
    return tables;
  }();
  return found.data();
}

const IntegerKernels* const* supported_integer_kernels() {
  static const std::vector<const IntegerKernels*> found = [] {
    std::vector<const IntegerKernels*> tables;
#ifdef ICL_X86
    if (has_avx512() && __builtin_cpu_supports("avx512vnni")) tables.push_back(&integer::avx512_vnni);
    if (has_avx512()) tables.push_back(&integer::avx512);
    if (has_avx_vnni()) tables.push_back(&integer::avx_vnni);
    if (has_avx2()) tables.push_back(&integer::avx2);
#endif
#ifdef ICL_ARM_DOT
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) tables.push_back(&integer::arm_dot);
#endif
    tables.insert(tables.end(), {&integer::generic, nullptr});
    return tables;
  }();
  return found.data();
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
