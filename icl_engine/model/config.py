"""The shape of a model, and what of it the engine refuses."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from icl_engine.errors import ModelError

ARCHITECTURES = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM"}
MAX_HEAD_DIM = 256


@dataclass(frozen=True)
class Config:
    layers: int
    hidden: int
    neurons: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    window: int  # a token sees this many, itself included; `context` where there is no sliding window
    eps: float
    tied: bool
    frequencies: tuple[float, ...]  # RoPE's radians per position, one per pair of dimensions

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if type(size) is int and size < 1:
                raise ValueError(f"{name} must be 1 or more, not {size}")

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def layer_weights(self) -> int:
        return self.hidden * (self.qkv_width + self.heads * self.head_dim + 3 * self.neurons)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


def read_config(folder: Path, name: str) -> Config:
    stored = read_json(folder / "config.json")
    kind, classes = stored.get("model_type"), stored.get("architectures") or []
    if str(kind) not in ARCHITECTURES or any(c != ARCHITECTURES[str(kind)] for c in classes):
        raise ModelError(
            f"{name} is a {kind} model ({', '.join(classes) or 'no architecture named'}); "
            f"the engine runs {' and '.join(ARCHITECTURES.values())}"
        )
    if quantisation := stored.get("quantization_config"):
        method = (
            quantisation.get("quant_method", "unknown method")
            if isinstance(quantisation, dict)
            else quantisation
        )
        raise ModelError(f"{name} is quantised ({method}); use its unquantised checkpoint")

    from transformers import AutoConfig

    try:
        return from_transformers(AutoConfig.from_pretrained(folder, trust_remote_code=False), name)
    except ModelError:
        raise
    except Exception as error:  # transformers' validators raise many types
        raise ModelError(f"{folder / 'config.json'} is not valid: {error}") from error


def from_transformers(source: Any, name: str) -> Config:
    head_dim = getattr(source, "head_dim", None) or source.hidden_size // source.num_attention_heads
    rope = source.rope_parameters
    unsupported = {
        "attention_bias": getattr(source, "attention_bias", False),
        "mlp_bias": getattr(source, "mlp_bias", False),
        f"hidden_act {source.hidden_act}": source.hidden_act not in ("silu", "swish"),
        # transformers reads a Mistral with these as another architecture, whose window differs by layer.
        "layer_types": source.model_type not in ARCHITECTURES,
        "is_causal false": not getattr(source, "is_causal", True),
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
        f"RoPE type {rope['rope_type']}": rope["rope_type"] not in ("default", "linear", "llama3"),
        f"head_dim {head_dim}": head_dim % 2 or head_dim > MAX_HEAD_DIM,
        "uneven groups of heads": source.num_attention_heads % source.num_key_value_heads,
    }
    if features := [feature for feature, used in unsupported.items() if used]:
        raise ModelError(f"{name} uses {' and '.join(features)}, which the engine does not support")
    window = source.sliding_window if source.model_type == "mistral" else None
    return Config(
        layers=source.num_hidden_layers,
        hidden=source.hidden_size,
        neurons=source.intermediate_size,
        heads=source.num_attention_heads,
        kv_heads=source.num_key_value_heads,
        head_dim=head_dim,
        vocab=source.vocab_size,
        context=source.max_position_embeddings,
        window=window or source.max_position_embeddings,
        eps=source.rms_norm_eps,
        tied=source.tie_word_embeddings,
        frequencies=tuple(_frequencies(rope, head_dim).tolist()),
    )


def _frequencies(rope: dict[str, Any], head_dim: int) -> torch.Tensor:
    plain = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope["rope_type"] == "default":
        return plain
    slowed = plain / rope["factor"]
    if rope["rope_type"] == "linear":
        return slowed
    # Llama 3 keeps the pairs that turned often within the original context, and slows the rest.
    turns = rope["original_max_position_embeddings"] / (2 * math.pi / plain)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return torch.lerp(slowed, plain, ((turns - low) / (high - low)).clamp(0, 1))
