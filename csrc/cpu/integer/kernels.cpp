// One table of integer kernels, for the instruction set that this file is compiled with.
#include "backward.h"
#include "linear.h"
#include "variance.h"

#define ICL_QUOTE(name) #name
#define ICL_NAME(name) ICL_QUOTE(name)

namespace icl::cpu::integer {

extern const IntegerKernels ICL_ISA;
const IntegerKernels ICL_ISA = {
    ICL_NAME(ICL_ISA), kWidth, kPanel, kLimitsPairs, kHasFastInt8, kHasFastInt16, panel_bytes, pack, embed,
    linear, gated, linear_backward, linear_backward16, update_variance16,
};

}  // namespace icl::cpu::integer
