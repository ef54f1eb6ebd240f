"""A PEFT adapter, LoRA or IA3, merged into each weight as that is read."""

import math
import re
from collections import defaultdict
from typing import Any

from torch import Tensor

from icl_engine.errors import ModelError
from icl_engine.model.folder import Folder, read_json
from icl_engine.model.shards import Stored, stored_in, text_name
from icl_engine.torch_modes import own_modes

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
_PARTS = r"lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?|ia3_l"
_PARTS += r"|(?:base_layer\.)?(?:weight|bias)"
_KEY = re.compile(rf"(?:{re.escape(PEFT_PREFIX)})?((?:(?!\.lora_|\.base_layer).)+)\.({_PARTS})")
# Options whose effect is in the tensors, and kinds of start that leave the base's weights as they are.
_KNOWN_OPTIONS = ("use_rslora", "use_dora", "eva_config", "runtime_config")
_OTHER_MODELS = (
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Adapter:
    def __init__(self, folder: Folder) -> None:
        self.name, self.path = folder.name, folder.path / ADAPTER_WEIGHTS
        self.settings = read_json(folder.path / ADAPTER_CONFIG)
        if features := _unsupported(self.settings):
            raise ModelError(
                f"the adapter in {self.name} uses {' and '.join(features)}, which the engine does not support"
            )
        if folder.fetch([ADAPTER_WEIGHTS]):
            raise ModelError(f"{self.name} has no {ADAPTER_WEIGHTS}; only safetensors weights are read")
        self.parts: dict[str, dict[str, Stored]] = defaultdict(dict)  # by the text model's module
        self.peft_names: dict[str, str] = {}  # what the settings call each module
        for stored in stored_in(self.path):
            if not (key := _KEY.fullmatch(stored.name)):
                raise ModelError(
                    f"the adapter in {self.name} holds {stored.name}, which the engine cannot apply"
                )
            if module := text_name(key[1]):
                self.parts[module][key[2].removeprefix("base_layer.").removesuffix(".weight")] = stored
                self.peft_names[module] = key[1]
        if not self.parts:
            raise ModelError(f"{self.path} holds no tensor of the text model")

    def replacement(self, name: str) -> Stored | None:
        """Where the adapter holds a whole tensor, as it does for `modules_to_save`."""
        module, _, kind = name.rpartition(".")
        return self.parts.get(module, {}).get(kind)

    def changes(self, name: str) -> bool:
        return name.rpartition(".")[0] in self.parts

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        """In float32, so that a small change is not rounded away."""
        module, _, kind = name.rpartition(".")
        parts = {
            part: stored
            for part, stored in self.parts.get(module, {}).items()
            if part not in ("weight", "bias")
        }
        if not parts:
            return tensor
        try:
            values = {part: stored.read().float() for part, stored in parts.items()}
            if "ia3_l" in values:
                return _rescaled(tensor.float(), values["ia3_l"])
            return tensor if kind == "bias" else self._with_lora(module, tensor.float(), values)
        except (KeyError, RuntimeError, TypeError, re.error) as error:
            raise ModelError(f"the adapter in {self.name} does not fit {name}: {error!r}") from error

    def _with_lora(self, module: str, weight: Tensor, values: dict[str, Tensor]) -> Tensor:
        embedding = "lora_embedding_A" in values
        down, up = (values[f"lora_embedding_{x}" if embedding else f"lora_{x}"] for x in "AB")
        patterns = self.settings.get("alpha_pattern") or {}
        own = (
            alpha
            for key, alpha in patterns.items()
            if re.fullmatch(rf"(.*\.)?({key})", self.peft_names[module])
        )
        alpha, rank = next(own, self.settings.get("lora_alpha", 8)), len(down)
        scale = alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)
        weight = weight.T if embedding else weight  # [outputs, inputs]
        if (len(up), down.shape[1]) != weight.shape:
            raise RuntimeError(f"it is for a weight of {[len(up), down.shape[1]]}")
        with own_modes():  # an export merges with no engine
            merged = weight.addmm(up, down, alpha=scale)
        if self.settings.get("use_dora"):
            merged *= (values["lora_magnitude_vector"] / merged.norm(dim=1))[:, None]
        return merged.T.contiguous() if embedding else merged


def _rescaled(tensor: Tensor, vector: Tensor) -> Tensor:
    """IA3's vector is [1, inputs] on a module's input, or [outputs, 1] on its output, and so on its bias too."""
    if tensor.ndim == 2:
        return tensor * vector
    return tensor * vector[:, 0] if vector.shape[1] == 1 else tensor


def _unsupported(settings: dict[str, Any]) -> list[str]:
    if (kind := settings.get("peft_type")) not in ("LORA", "IA3"):
        return [f"the method {kind}"]
    features = [
        key
        for key, value in settings.items()
        if value
        and key not in _KNOWN_OPTIONS
        and (key.startswith("use_") or key.endswith("_config") or key in _OTHER_MODELS)
    ]
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        features.append(f"init_lora_weights {start}")
    return features
