"""What a model is, whatever its family: its sizes, what each layer computes, and its tensors' names."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
Activation = Literal["silu", "gelu"]  # GELU in its tanh form
HeadNorm = Literal["each-head", "all-heads"]  # what one RMSNorm of the queries, or of the keys, covers
Site = Literal["residual", "neurons", "heads"]  # a layer's output, down_proj's input, o_proj's input
SITES: tuple[Site, ...] = get_args(Site)


def down_proj(layer: int) -> str:
    return f"model.layers.{layer}.mlp.down_proj.weight"


@dataclass(frozen=True)
class Rope:
    """A rotary embedding. `frequencies` has the radians per position of each pair of dimensions that is rotated."""

    frequencies: tuple[float, ...] = ()
    long_frequencies: tuple[float, ...] = ()  # LongRoPE uses these at every position of a long sequence
    scale: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True)
class LayerSpec:
    window: int  # a token sees this many tokens, itself included; the context if no window slides
    score_scale: float
    score_cap: float | None = None  # a score s becomes cap * tanh(s / cap)
    rope: Rope = Rope()
    qkv_bias: bool = False
    out_bias: bool = False
    head_norm: HeadNorm | None = None
    activation: Activation = "silu"

    def __post_init__(self) -> None:
        _check_positive(window=self.window, score_scale=self.score_scale, score_cap=self.score_cap)


class NormNames(NamedTuple):
    """The modules that normalise a sublayer's input and its output. Each is None where there is no such norm."""

    before: str | None
    after: str | None = None


@dataclass(frozen=True)
class Names:
    """The names of a layer's modules in a family's checkpoints."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # or one that holds all three
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    attention_norms: NormNames = NormNames("input_layernorm")  # noqa: RUF009 (a tuple)
    ffn_norms: NormNames = NormNames("post_attention_layernorm")  # noqa: RUF009
    text_model: str = "model"  # where transformers holds the layers, and so where PEFT looks for them


@dataclass(frozen=True)
class Config:
    hidden: int
    neurons: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    eps: float
    specs: tuple[LayerSpec, ...]
    names: Names = Names()
    tied: bool = False
    short_context: int | None = None  # a longer sequence takes LongRoPE's long frequencies
    norm_offset: float = 0.0  # added to every norm's weight
    embedding_scale: float = 1.0
    logit_cap: float | None = None

    def __post_init__(self) -> None:
        sizes = {name: size for name, size in vars(self).items() if type(size) is int}
        _check_positive(**sizes, layers=self.layers, final_logit_softcapping=self.logit_cap)

    @property
    def layers(self) -> int:
        return len(self.specs)

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def layer_weights(self) -> int:
        return self.hidden * (self.qkv_width + self.heads * self.head_dim + 3 * self.neurons)

    @property
    def weights(self) -> int:
        """The number of weights in all the matrices."""
        return self.layers * self.layer_weights + (1 if self.tied else 2) * self.vocab * self.hidden

    def width(self, site: Site) -> int:
        return {"residual": self.hidden, "neurons": self.neurons, "heads": self.heads * self.head_dim}[site]

    def is_long(self, tokens: int) -> bool:
        return self.short_context is not None and tokens > self.short_context


def _check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be above 0, not {value}")
