"""Compiles what the cuda backend would launch, with no GPU, and prints a line of JSON for each kernel.

Run it with TRITON_INTERPRET=0, a compute capability and names of cases.
The real launchers run, so each kernel is specialised as on a card.
"""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from devices import Target, sized
from triton.backends.compiler import GPUTarget

from icl_engine.kernels.fused_swiglu import TILINGS, fused_swiglu
from icl_engine.model.step import indices

# With norms of the heads, as OLMo 2 and Qwen3 have at these sizes, so that every kernel is launched.
LLAMA = sized(4096, 11008, 32, 32, 128, head_norm="all-heads")
MISTRAL = sized(4096, 14336, 32, 8, 128, head_norm="each-head")
GEMMA = sized(3584, 14336, 16, 8, 256, score_cap=50.0, activation="gelu", head_norm="each-head")
CASES = {  # config, dtype, masks, dimensions that turn
    "mistral": (MISTRAL, torch.bfloat16, 2, 128),
    "llama": (LLAMA, torch.float16, 0, 128),
    "gemma": (GEMMA, torch.bfloat16, 2, 0),
    "odd": (sized(70, 107, 9, 3, 256, head_norm="all-heads"), torch.bfloat16, 2, 192),
    "float32": (sized(head_dim=256), torch.float32, 2, 256),
}


def launch_all(wide, config, dtype, masks, turned):
    target, (spec,) = Target(torch.device("cpu"), dtype), config.specs
    ops, hidden, neurons = target.ops(config), config.hidden, config.neurons
    ops.wide = wide

    def blank(*shape):
        return torch.empty(shape, dtype=dtype)

    cache, gains = blank(2, config.kv_heads, 9, config.head_dim), target.gains(masks, 2, neurons)
    ops.add_norm(blank(2, hidden), blank(2, hidden) if masks else None, torch.empty(hidden))
    ops.norm_backward(blank(2, hidden), blank(2, hidden), torch.empty(hidden), blank(2, hidden))
    if spec.head_norm:
        weight = torch.empty(config.heads + config.kv_heads, config.head_dim)
        ops.norm_heads(blank(2, config.qkv_width), weight, spec.head_norm)
        ops.norm_heads_backward(
            blank(2, config.qkv_width), blank(2, config.qkv_width), weight, spec.head_norm
        )
    ops.rope_store(blank(2, config.qkv_width), torch.empty(2, turned), torch.zeros(2).int(), cache)
    ops.swiglu(blank(2, 2 * neurons), gains, spec.activation)
    ops.swiglu_backward(blank(2, neurons), blank(2, 2 * neurons), gains, spec.activation)
    for rows in (2, 1000):
        qkv, step = blank(rows, config.qkv_width), (indices([[0, 1, 0, 0, rows]]), indices([0] * rows))
        attended = ops.attention(qkv, cache, ops.plan_attention(*step), spec)
        plan, rotation = ops.plan_backward(*step), torch.empty(rows, turned)
        ops.attention_backward(attended.output, qkv, cache, plan, spec, attended, rotation)
    for most in TILINGS if dtype != torch.float32 else ():
        mask = (gains.table, gains.rows) if masks else (None, None)
        fused_swiglu(
            blank(min(most, 1000), hidden), blank(2 * neurons, hidden), *mask, spec.activation == "gelu", wide
        )


def compile_all(capability, cases):
    compiled = []
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *args, **options: compiled.append(kernel.run(*args, grid=grid, warmup=True, **options))
    )
    for case in cases:
        launch_all(capability == 90, *CASES[case])
        yield from ((case, kernel) for kernel in compiled)
        compiled.clear()


def stack_bytes(kernel):
    """Return the size of each thread's stack, where registers that spill go."""
    with NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.check_output(command, text=True)
        return int(re.search(r"STACK:(\d+)", report)[1])


if __name__ == "__main__":
    for case, kernel in compile_all(int(sys.argv[1]), sys.argv[2:]):
        instructions = [
            word for word in ("wgmma", "mma.sync", "tf32", "cp.async") if word in kernel.asm["ptx"]
        ]
        found = {"case": case, "name": kernel.name, "shared": kernel.metadata.shared, "uses": instructions}
        found |= {"stack": stack_bytes(kernel), "fused": kernel.metadata.enable_fp_fusion}
        print(json.dumps(found | {"triton": triton.__version__}))
