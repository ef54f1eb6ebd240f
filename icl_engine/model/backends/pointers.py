"""The one check between a tensor and a kernel that takes its address."""

import torch
from torch import Tensor


def address(
    tensor: Tensor,
    *shape: int,
    dtype: torch.dtype = torch.float32,
    cuda: bool = False,
    sliced: bool = False,
) -> int:
    """Return a tensor's address, if it is laid out as the kernel assumes. `sliced` allows rows of wider ones."""
    laid_out = tensor.stride(-1) == 1 if sliced else tensor.is_contiguous()
    placed = tensor.is_cuda if cuda else tensor.is_cpu
    if tensor.shape != shape or tensor.dtype != dtype or not placed or not laid_out:
        raise ValueError(
            f"a kernel expects contiguous {dtype} {list(shape)} on {'CUDA' if cuda else 'the CPU'}, and got "
            f"{tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        )
    return tensor.data_ptr()
