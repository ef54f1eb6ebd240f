"""The families that the engine runs, and how each one's config becomes a `Config`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from icl_engine.errors import ModelError
from icl_engine.model.checkpoint.folder import read_json
from icl_engine.model.checkpoint.rope import ROPE_TYPES, context_of, read_rope
from icl_engine.model.config import Activation, Config, HeadNorm, LayerSpec, Names, NormNames, Rope

MAX_HEAD_DIM = 256
ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


@dataclass(frozen=True)
class Family:
    """What a family's class in transformers computes. A config key that the class does not read has no effect."""

    architecture: str
    names: Names = Names()
    biases: Literal["never", "qkv", "if-set"] = "if-set"
    window: Literal["never", "always", "by-layer"] = "by-layer"
    head_norm: HeadNorm | None = None
    partial_rotary: bool = False
    norm_offset: float = 0.0
    scaled_embedding: bool = False
    # The remaining fields each name the config's key for that setting, if the family has one.
    activation: str = "hidden_act"
    rope_layers: str | None = None
    score_divisor: str | None = None  # its root divides the scores, in place of the head dim's
    score_cap: str | None = None
    logit_cap: str | None = None


_AFTER_ATTENTION, _AFTER_FFN = "post_attention_layernorm", "post_feedforward_layernorm"
_GEMMA2 = Family(
    "Gemma2ForCausalLM",
    Names(
        attention_norms=NormNames("input_layernorm", _AFTER_ATTENTION),
        ffn_norms=NormNames("pre_feedforward_layernorm", _AFTER_FFN),
    ),
    norm_offset=1.0,
    scaled_embedding=True,
    activation="hidden_activation",
    score_divisor="query_pre_attn_scalar",
    score_cap="attn_logit_softcapping",
    logit_cap="final_logit_softcapping",
)
_GEMMA3 = replace(_GEMMA2, architecture="Gemma3ForCausalLM", head_norm="each-head", score_cap=None)

FAMILIES = {  # by model_type
    "llama": Family("LlamaForCausalLM", window="never"),
    "mistral": Family("MistralForCausalLM", biases="never", window="always"),
    "ministral": Family("MinistralForCausalLM", biases="never"),
    "qwen2": Family("Qwen2ForCausalLM", biases="qkv"),
    "qwen3": Family("Qwen3ForCausalLM", head_norm="each-head"),
    "smollm3": Family("SmolLM3ForCausalLM", rope_layers="no_rope_layers"),  # 1 where a layer has RoPE
    "phi3": Family(
        "Phi3ForCausalLM",
        Names(qkv=("qkv_proj",), gate_up=("gate_up_proj",)),
        biases="never",
        window="always",
        partial_rotary=True,
    ),
    "olmo2": Family(
        "Olmo2ForCausalLM",
        Names(attention_norms=NormNames(None, _AFTER_ATTENTION), ffn_norms=NormNames(None, _AFTER_FFN)),
        window="never",
        head_norm="all-heads",
    ),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma3": replace(
        _GEMMA3,
        architecture="Gemma3ForConditionalGeneration",
        names=replace(_GEMMA3.names, text_model="model.language_model"),
        logit_cap=None,
    ),
}


def read_config(folder: Path, name: str) -> Config:
    _check_kind(read_json(folder / "config.json"), name)

    from transformers import AutoConfig

    try:
        return from_transformers(AutoConfig.from_pretrained(folder, trust_remote_code=False), name)
    except ModelError:
        raise
    except Exception as error:  # transformers' validators raise many types
        raise ModelError(f"{folder / 'config.json'} is not valid: {error}") from error


def _check_kind(stored: dict[str, Any], name: str) -> None:
    kind, classes = stored.get("model_type"), stored.get("architectures") or []
    described = f"{kind} model ({', '.join(classes) or 'no architecture named'})"
    if any(stored.get(key) for key in _EXPERT_COUNTS):
        raise ModelError(f"{name} is a {described}, a mixture of experts, which the engine does not support")
    family = FAMILIES.get(str(kind))
    if family is None:
        raise ModelError(f"{name} is a {described}; the engine runs the model types {', '.join(FAMILIES)}")
    if any(each != family.architecture for each in classes):
        raise ModelError(f"{name} is a {described}; of that type the engine runs {family.architecture}")
    if method := stored.get("quantization_config") or stored.get("quantization"):
        if isinstance(method, dict):
            method = method.get("quant_method", "unknown method")
        raise ModelError(f"{name} is quantised ({method}); use its unquantised checkpoint")


def from_transformers(whole: Any, name: str) -> Config:
    family, source = FAMILIES[whole.model_type], whole.get_text_config()
    head_dim = getattr(source, "head_dim", None) or source.hidden_size // source.num_attention_heads
    kinds = _layer_kinds(source, family)
    # Gemma 3 has RoPE parameters for each kind of layer.
    rope_of = {kind: source.rope_parameters.get(kind, source.rope_parameters) for kind in kinds}
    if features := _unsupported(source, family, head_dim, rope_of):
        raise ModelError(f"{name} uses {' and '.join(features)}, which the engine does not support")

    def setting(key: str | None) -> Any:
        return getattr(source, key) if key else None

    context, short_context = context_of(source, list(rope_of.values()))
    ropes = {kind: read_rope(source, kind, head_dim) for kind in rope_of}
    turning = setting(family.rope_layers) or [True] * len(kinds)
    bias = family.biases == "if-set" and source.attention_bias
    specs = [
        LayerSpec(
            window=(source.sliding_window or context) if kind == "sliding_attention" else context,
            score_scale=(setting(family.score_divisor) or head_dim) ** -0.5,
            score_cap=setting(family.score_cap),
            rope=ropes[kind] if turning[layer] else Rope(),
            qkv_bias=bias or family.biases == "qkv",
            out_bias=bias,
            head_norm=family.head_norm,
            activation=ACTIVATIONS[setting(family.activation)],
        )
        for layer, kind in enumerate(kinds)
    ]
    return Config(
        hidden=source.hidden_size,
        neurons=source.intermediate_size,
        heads=source.num_attention_heads,
        kv_heads=source.num_key_value_heads,
        head_dim=head_dim,
        vocab=source.vocab_size,
        context=context,
        eps=source.rms_norm_eps,
        specs=tuple(specs),
        names=family.names,
        tied=whole.tie_word_embeddings,
        short_context=short_context,
        norm_offset=family.norm_offset,
        embedding_scale=source.hidden_size**0.5 if family.scaled_embedding else 1.0,
        logit_cap=setting(family.logit_cap),
    )


def _layer_kinds(source: Any, family: Family) -> list[str]:
    if family.window == "by-layer":
        return source.layer_types
    return ["sliding_attention" if family.window == "always" else "full_attention"] * source.num_hidden_layers


def _unsupported(source: Any, family: Family, head_dim: int, rope_of: dict[str, Any]) -> list[str]:
    activation = getattr(source, family.activation)
    features = {
        "mlp_bias": getattr(source, "mlp_bias", False),
        f"{family.activation} {activation}": activation not in ACTIVATIONS,
        "is_causal false": not getattr(source, "is_causal", True),
        "use_bidirectional_attention": getattr(source, "use_bidirectional_attention", False),
        f"head_dim {head_dim}": head_dim % 2 or head_dim > MAX_HEAD_DIM,
        "uneven groups of heads": source.num_attention_heads % source.num_key_value_heads,
    }
    for kind, rope in rope_of.items():
        share = rope.get("partial_rotary_factor", 1)
        features[f"layers of type {kind}"] = kind not in ("full_attention", "sliding_attention")
        features[f"RoPE type {rope['rope_type']}"] = rope["rope_type"] not in ROPE_TYPES
        allowed = share == 1 or (family.partial_rotary and 0 < share < 1)
        features[f"partial_rotary_factor {share}"] = not allowed
    return [feature for feature, used in features.items() if used]
