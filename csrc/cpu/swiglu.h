// SwiGLU, or GeGLU, with a table of gains. A row of `gate_up` holds the gates, then the ups.
#pragma once

#include "simd.h"

namespace icl::cpu {
namespace {

// Both gates are x * sigmoid(z). For SiLU z is x, and for GELU in its tanh form it is this cubic.
constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;

ICL_INLINE Floats opening(Floats x, bool gelu) { return sigmoid(gelu ? x * (kLinear + kCubic * x * x) : x); }
ICL_INLINE Floats steepness(Floats x, bool gelu) { return gelu ? kLinear + 3 * kCubic * x * x : splat(1); }

ICL_INLINE const float* gains_of(Gains gains, int64_t row, int64_t neurons) {
  return gains.table ? gains.table + gains.rows[row] * neurons : nullptr;
}

void swiglu(const float* gate_up, Gains gains, bool gelu, int64_t rows, int64_t neurons, float* output) {
#pragma omp parallel for if (rows * neurons > kParallelFloats)
  for (int64_t row = 0; row < rows; ++row) {
    const float *gates = gate_up + row * 2 * neurons, *ups = gates + neurons, *gain = gains_of(gains, row, neurons);
    for_vectors(neurons, [&](int64_t i, int64_t n) __attribute__((always_inline)) {
      Floats gate = load(gates + i, n), active = gate * opening(gate, gelu) * load(ups + i, n);
      store(output + row * neurons + i, gain ? active * load(gain + i, n) : active, n);
    });
  }
}

// Threads take columns, so each gain's gradient is summed in row order.
void swiglu_backward(const float* grad, const float* gate_up, Gains gains, bool gelu, int64_t rows, int64_t neurons,
                     float* grad_gate_up, float* grad_gains) {
  int64_t width = round_up(ceil_div(neurons, thread_count()), 64);
#pragma omp parallel for if (rows * neurons > kParallelFloats)
  for (int64_t first = 0; first < neurons; first += width) {
    int64_t length = min(width, neurons - first);
    float* totals = grad_gains + first;
    memset(totals, 0, length * sizeof(float));
    for (int64_t row = 0; row < rows; ++row) {
      const float *gates = gate_up + row * 2 * neurons + first, *gain = gains_of(gains, row, neurons);
      float* out = grad_gate_up + row * 2 * neurons + first;
      for_vectors(length, [&](int64_t i, int64_t n) __attribute__((always_inline)) {
        Floats gate = load(gates + i, n), up = load(gates + neurons + i, n), open = opening(gate, gelu);
        Floats g = load(grad + row * neurons + first + i, n), opened = gate * open;
        store(totals + i, load(totals + i, n) + g * opened * up, n);
        if (gain) g *= load(gain + first + i, n);
        store(out + i, g * up * (open + opened * (1.f - open) * steepness(gate, gelu)), n);
        store(out + neurons + i, g * opened, n);
      });
    }
  }
}

}  // namespace
}  // namespace icl::cpu
