"""A gain for each FFN neuron, and its file."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real

import safetensors.torch
import torch
from torch import Tensor

from icl_engine.errors import MaskError
from icl_engine.files import PathLike, write_file

FORMAT, FORMAT_VERSION = "icl-engine-mask", 1


@dataclass(frozen=True, eq=False, repr=False)
class Mask:
    """`gains` [layers, neurons] multiplies each neuron's activation at every position."""

    gains: Tensor
    _: KW_ONLY
    model: str | None = None
    method: str | None = None
    p: float | None = None
    alpha: float | None = None
    fingerprint: str | None = None  # of the model's weights; an engine with another refuses the mask

    def __post_init__(self) -> None:
        object.__setattr__(self, "gains", per_neuron(self.gains, "gains"))

    def __repr__(self) -> str:
        return f"Mask({list(self.gains.shape)}, method={self.method!r}, p={self.p}, alpha={self.alpha})"

    @classmethod
    def top(
        cls,
        scores: Tensor,
        p: float = 0.25,
        alpha: float = 1.7,
        *,
        model: str | None = None,
        method: str | None = None,
    ) -> "Mask":
        """`alpha` on the top fraction `p` of all layers' neurons together. Ties go to the lower index."""
        check_cell(p, alpha)
        gains = top_gains(ranks(per_neuron(scores, "scores")), p, alpha)
        return cls(gains, model=model, method=method, p=float(p), alpha=float(alpha))

    def save(self, path: PathLike) -> None:
        write_file(path, self.to_bytes())

    def to_bytes(self) -> bytes:
        metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
        metadata |= {
            name: str(value) for name, value in vars(self).items() if name != "gains" and value is not None
        }
        return safetensors.torch.save({"gains": per_neuron(self.gains, "gains")}, metadata)

    @classmethod
    def load(cls, path: PathLike) -> "Mask":
        try:
            with safetensors.safe_open(path, "pt") as file:
                stored = file.metadata() or {}
                if stored.get("format") != FORMAT:
                    raise MaskError("it is not an icl-engine mask")
                if stored.get("format_version") != str(FORMAT_VERSION):
                    raise MaskError(
                        f"it has format version {stored.get('format_version')}; upgrade icl-engine"
                    )
                p, alpha = (float(stored[name]) if name in stored else None for name in ("p", "alpha"))
                names = {name: stored.get(name) for name in ("model", "method", "fingerprint")}
                return cls(file.get_tensor("gains"), p=p, alpha=alpha, **names)
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise MaskError(f"cannot read the mask {path}: {error}") from error


def per_neuron(values: object, name: str) -> Tensor:
    """A checked float32 copy on the CPU."""
    try:
        tensor = torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True).contiguous()
    except (TypeError, ValueError, RuntimeError) as error:
        raise MaskError(f"{name} must be numbers, [layers, neurons]: {error}") from error
    if tensor.ndim != 2 or not tensor.numel():
        raise MaskError(f"{name} must have the shape [layers, neurons], not {list(tensor.shape)}")
    if len(bad := (~tensor.isfinite()).nonzero()):
        layer, neuron = bad[0].tolist()
        raise MaskError(f"{name} hold a NaN or an infinite value, first at layer {layer}, neuron {neuron}")
    return tensor


def check_cell(p: float, alpha: float) -> None:
    if not (isinstance(p, Real) and 0 <= p <= 1):
        raise MaskError(f"p is a fraction from 0 to 1, not {p!r}")
    if not (isinstance(alpha, Real) and abs(alpha) <= torch.finfo(torch.float32).max):
        raise MaskError(f"alpha must be a finite number, not {alpha!r}")


def ranks(scores: Tensor) -> Tensor:
    """Each neuron's place, 0 being the highest score."""
    return scores.flatten().argsort(descending=True, stable=True).argsort().view_as(scores).int()


def top_gains(ranked: Tensor, p: float, alpha: float) -> Tensor:
    layers, neurons = ranked.shape
    return torch.ones(layers, neurons, dtype=torch.float32).masked_fill_(
        ranked < round(p * layers * neurons), alpha
    )
