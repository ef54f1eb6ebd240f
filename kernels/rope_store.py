"""RoPE on the queries in place, and the rotated keys and the values written to the cache."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    inside: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    first = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    tl.debug_barrier()  # in place, and two warps may hold the same element
    tl.store(target, first * cos - second * sin, mask=inside)
    tl.store(target + HALF, second * cos + first * sin, mask=inside)


@triton.jit(do_not_specialize=["capacity"])
def rope_store_kernel(
    qkv: tl.tensor,
    rotation: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    DIM: tl.constexpr = 2 * HALF
    row = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    cos = tl.load(rotation + row * DIM + pair, mask=pair < HALF, other=0.0)
    sin = tl.load(rotation + row * DIM + HALF + pair, mask=pair < HALF, other=0.0)
    source = qkv + row * ((HEADS + 2 * KV_HEADS) * DIM) + pair

    head = tl.arange(0, BLOCK_HEADS)[:, None]
    queries = source + head * DIM
    _rotate(queries, queries, (head < HEADS) & (pair < HALF), cos, sin, HALF)

    kv_head = tl.arange(0, BLOCK_KV_HEADS)[:, None].to(tl.int64)
    inside = (kv_head < KV_HEADS) & (pair < HALF)
    slot = tl.load(slots + row)
    keys = source + (HEADS + kv_head) * DIM
    _rotate(keys, cache + (kv_head * capacity + slot) * DIM + pair, inside, cos, sin, HALF)

    values = keys + KV_HEADS * DIM
    stored = cache + ((KV_HEADS + kv_head) * capacity + slot) * DIM + pair
    tl.store(stored, tl.load(values, mask=inside), mask=inside)
    tl.store(stored + HALF, tl.load(values + HALF, mask=inside), mask=inside)


def rope_store(qkv: Tensor, rotation: Tensor, slots: Tensor, cache: Tensor) -> None:
    _, kv_heads, capacity, head_dim = cache.shape
    sizes = (qkv.shape[1] // head_dim - 2 * kv_heads, kv_heads, head_dim // 2)
    blocks = map(triton.next_power_of_2, sizes)
    rope_store_kernel[(len(qkv),)](qkv, rotation, slots, cache, capacity, *sizes, *blocks, num_warps=8)
