"""RoPE on the queries in place, and the rotated keys and the values written to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from icl_engine.kernels.options import OPTIONS


@triton.jit
def rotate(
    source: tl.tensor,
    target: tl.tensor,
    live: tl.tensor,
    angles: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    BACK: tl.constexpr = False,
) -> None:
    """Rotate 2 * PAIRS dimensions of the heads at `source` [heads, 1]. `angles` is one address, or each head's."""
    pair = tl.arange(0, BLOCK)[None, :]
    inside = live & (pair < PAIRS)
    cos = tl.load(angles + pair, mask=pair < PAIRS, other=0.0)
    sin = tl.load(angles + PAIRS + pair, mask=pair < PAIRS, other=0.0)
    if BACK:
        sin = -sin
    first = tl.load(source + pair, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(source + PAIRS + pair, mask=inside, other=0.0).to(tl.float32)
    tl.debug_barrier()  # in place, and two warps may hold the same element
    tl.store(target + pair, first * cos - second * sin, mask=inside)
    tl.store(target + PAIRS + pair, second * cos + first * sin, mask=inside)


@triton.jit(do_not_specialize=["capacity"])
def rope_store_kernel(
    qkv: tl.tensor,
    rotation: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    source = qkv + row * ((HEADS + 2 * KV_HEADS) * DIM)
    kv_head, dim = tl.arange(0, BLOCK_KV_HEADS)[:, None].to(tl.int64), tl.arange(0, BLOCK_DIM)[None, :]
    slot = tl.load(slots + row)
    keys, stored_keys = source + (HEADS + kv_head) * DIM, cache + (kv_head * capacity + slot) * DIM

    if PAIRS > 0:
        head, angles = tl.arange(0, BLOCK_HEADS)[:, None], rotation + row * (2 * PAIRS)
        rotate(source + head * DIM, source + head * DIM, head < HEADS, angles, PAIRS, BLOCK_PAIRS)
        rotate(keys, stored_keys, kv_head < KV_HEADS, angles, PAIRS, BLOCK_PAIRS)

    inside = (kv_head < KV_HEADS) & (dim < DIM)
    if 2 * PAIRS < DIM:
        unturned = inside & (dim >= 2 * PAIRS)
        tl.store(stored_keys + dim, tl.load(keys + dim, mask=unturned), mask=unturned)
    stored_values = cache + ((KV_HEADS + kv_head) * capacity + slot) * DIM
    tl.store(stored_values + dim, tl.load(keys + KV_HEADS * DIM + dim, mask=inside), mask=inside)


def rope_store(qkv: Tensor, rotation: Tensor, slots: Tensor, cache: Tensor) -> None:
    _, kv_heads, capacity, head_dim = cache.shape
    sizes = (qkv.shape[1] // head_dim - 2 * kv_heads, kv_heads, head_dim, rotation.shape[1] // 2)
    blocks = map(triton.next_power_of_2, sizes)
    angles = rotation if rotation.numel() else None
    rope_store_kernel[(len(qkv),)](
        qkv, angles, slots, cache, capacity, *sizes, *blocks, num_warps=8, **OPTIONS
    )
