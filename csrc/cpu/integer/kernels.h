// The CPU kernels that multiply integers. Their instruction sets differ from those of floats, so they have tables of
// their own. All arguments and results are float32, and the rounding happens inside.
#pragma once

#include "../kernels.h"

namespace icl::cpu {

// A weight [outputs, inputs] at about a byte a value, as `IntegerKernels::pack` of the same table wrote it.
struct Int8Matrix {
  const void* data;
  int64_t outputs, inputs;
};

struct IntegerKernels {
  const char* name;
  int panel;           // outputs that are packed together
  int float_panel;     // the `Kernels::panel` of the `Matrix` that `linear_backward16` reads
  bool limits_pairs;   // whether inputs are rounded more coarsely, so that no sum of two products leaves 16 bits
  bool has_fast_int8;  // whether 8-bit products are faster than float32's
  bool has_fast_int16;
  int64_t (*panel_bytes)(int64_t inputs);
  // Rounds `outputs` rows of a weight into whole panels, which are 64-byte aligned.
  void (*pack)(const float* weight, int64_t outputs, int64_t inputs, void* panels);
  // The rows of the weight that `tokens` name, as rounding left them.
  void (*embed)(const int32_t* tokens, int64_t rows, Int8Matrix weight, float* y);
  // y = x W^T + bias (if given), with x rounded to 8 bits.
  void (*linear)(const float* x, int64_t rows, Int8Matrix weight, const float* bias, float* y);
  // `Kernels::swiglu` of x W^T, which is never stored. The neurons must fill whole panels.
  void (*gated)(const float* x, int64_t rows, Int8Matrix gate_up, Gains gains, bool gelu, float* output);
  // grad_x = grad_y W, in 16-bit integers.
  void (*linear_backward)(const float* grad_y, int64_t rows, Int8Matrix weight, float* grad_x);
  // The kernels of `Kernels` that have these names, with their products in 16-bit integers.
  void (*linear_backward16)(const float* grad_y, int64_t rows, Matrix weight, float* grad_x);
  void (*update_variance16)(const float* g, int64_t g_stride, const float* h, int64_t rows, int64_t neurons,
                            int64_t hidden, int64_t count, float* mean, float* squares);
};

// The tables that this CPU can run, fastest first, ending in null.
const IntegerKernels* const* supported_integer_kernels();

}  // namespace icl::cpu
