"""The compiler's options that every kernel is launched with."""

from typing import Any

# Fused multiply-adds are faster and round once. Triton's default for them differs between its releases.
OPTIONS: dict[str, Any] = {"enable_fp_fusion": True}
