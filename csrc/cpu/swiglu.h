// SwiGLU with a table of gains. A row of `gate_up` holds the gates, then the ups.
#pragma once

#include "simd.h"

namespace icl::cpu {
namespace {

ICL_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }

ICL_INLINE const float* gains_of(Gains gains, int64_t row, int64_t neurons) {
  return gains.table ? gains.table + gains.rows[row] * neurons : nullptr;
}

void swiglu(const float* gate_up, Gains gains, int64_t rows, int64_t neurons, float* output) {
#pragma omp parallel for if (rows * neurons > kParallelFloats)
  for (int64_t row = 0; row < rows; ++row) {
    const float *gates = gate_up + row * 2 * neurons, *ups = gates + neurons, *gain = gains_of(gains, row, neurons);
    for_vectors(neurons, [&](int64_t i, int64_t n) __attribute__((always_inline)) {
      Floats gate = load(gates + i, n), active = gate * sigmoid(gate) * load(ups + i, n);
      store(output + row * neurons + i, gain ? active * load(gain + i, n) : active, n);
    });
  }
}

// Threads take columns, so each gain's gradient is summed in row order.
void swiglu_backward(const float* grad, const float* gate_up, Gains gains, int64_t rows, int64_t neurons,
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
        Floats gate = load(gates + i, n), up = load(gates + neurons + i, n), open = sigmoid(gate);
        Floats g = load(grad + row * neurons + first + i, n), silu = gate * open;
        store(totals + i, load(totals + i, n) + g * silu * up, n);
        if (gain) g *= load(gain + first + i, n);
        store(out + i, g * up * (open + silu * (1.f - open)), n);
        store(out + neurons + i, g * silu, n);
      });
    }
  }
}

}  // namespace
}  // namespace icl::cpu
