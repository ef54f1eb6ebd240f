"""The random inputs on which kernels are checked: a model's own widths, and odd numbers of rows."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from icl_engine.model.backends.ops import Gains, Ops
from icl_engine.model.config import Config, LayerSpec
from icl_engine.model.step import LENGTH, POSITION, SLOT, Indices, indices, ranges
from icl_engine.runtime.scheduling.tree import MaskedPrompt, PrefixTree

SHORT_WINDOW = 71  # this window is tried beside any sliding window that the checks' prompts would not reach
MOST_VOCAB = 2003
MASKS = 16


def sample_config(config: Config) -> Config:
    """Return a model that launches the same kernels, with one layer of each kind and a small vocabulary."""
    specs = list(config.specs)
    specs += [
        replace(spec, window=SHORT_WINDOW) for spec in specs if SHORT_WINDOW < spec.window < config.context
    ]
    return replace(
        config,
        specs=tuple(dict.fromkeys(specs)),
        vocab=min(config.vocab, MOST_VOCAB),
        # Each of these would hide what the layers add to the logits.
        tied=False,
        embedding_scale=1.0,
        logit_cap=None,
    )


def prefix_tree(shared: int, own: list[int], masks: int = 1) -> PrefixTree:
    """Return a tree of prompts that share `shared` tokens and then have `own`. They take the masks in turn."""
    prompts = [
        MaskedPrompt(index % masks, indices([0] * shared + [1 + index] * count))
        for index, count in enumerate(own)
    ]
    return PrefixTree(sorted(prompts, key=MaskedPrompt.order))


def in_pages(spans: Indices, page: int) -> Indices:
    """Return the same keys in spans of at most `page`, as the pages of a response are."""
    counts = -(-spans[:, LENGTH] // page)
    paged, skipped = np.repeat(spans, counts, 0), ranges(np.zeros_like(counts), counts) * page
    paged[:, [SLOT, POSITION]] += skipped[:, None]
    paged[:, LENGTH] = np.minimum(paged[:, LENGTH] - skipped, page)
    return paged


class Inputs:
    """Draws inputs for `ops`. Two of these draw equal values, rounded to `dtype` whatever type `ops` computes in."""

    def __init__(self, ops: Ops, dtype: torch.dtype) -> None:
        self.ops, self.config, self.dtype = ops, ops.config, dtype
        # The caller's random numbers are left alone.
        self.generator = torch.Generator(ops.device).manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.ops.device, dtype=torch.float32)

    def activations(self, *shape: int, spread: float = 1.0) -> Tensor:
        return self.floats(*shape).mul_(spread).to(self.dtype).to(self.ops.dtype)

    def weight(self, outputs: int, inputs: int, stored: torch.dtype = torch.bfloat16) -> Tensor:
        """Draw a packed weight, as if from a checkpoint of the type `stored`."""
        return self.ops.pack(self.floats(outputs, inputs).mul_(inputs**-0.5).to(self.dtype).to(stored))

    def norm_weight(self, *shape: int) -> Tensor:
        return 1 + self.floats(*shape) / 2

    def gain_table(self, *shape: int) -> Tensor:
        return 0.25 + 2.5 * self.floats(*shape).sigmoid()

    def gains(self, rows: int) -> Gains:
        """Draw gains that differ between neighbouring rows. Row 0 avoids mask 0, so an ignored index shows."""
        lines = indices((3 + 7 * np.arange(rows)) % MASKS)
        return Gains(self.gain_table(MASKS, self.config.neurons), self.ops.upload(lines))

    def rotation(self, rows: int, spec: LayerSpec) -> Tensor:
        angles = 3 * self.floats(rows, len(spec.rope.frequencies))
        return torch.cat([angles.cos(), angles.sin()], 1)

    def cache(self, slots: int) -> Tensor:
        config = self.config
        return self.activations(2, config.kv_heads, slots, config.head_dim).to(self.ops.cache_dtype)

    def qkv(self, rows: int, spec: LayerSpec, score_spread: float = 2.0) -> Tensor:
        """Draw `qkv` rows whose scores against the keys of `cache` have the standard deviation `score_spread`."""
        spread = score_spread / (spec.score_scale * self.config.head_dim**0.5)
        return self.activations(rows, self.config.qkv_width, spread=spread)
