"""One layer of a LoRA: the names of its tensors, its scaling, and the change that it makes to a weight."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from trtcmp._core.loaders.key_maps import Tensors
from trtcmp._core.loaders.lora_files import config_beside
from trtcmp._core.loaders.model_files import read_metadata
from trtcmp._util.errors import InputError
from trtcmp._util.records import read_json

_KINDS = ("LORA", "LOHA", "LOKR")
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")

_NAMED = r"(?:\.(?!bias)\w+)??(?:\.weight)?"  # PEFT may leave the adapter's name in
_LOW_RANK = r"(?:\.lora_|[._]lora\.|\.lora_linear_layer\.)"
_ROLES = {
    "up_bias": r"\.lora_(?:B|up)(?:\.\w+)?\.bias",
    "down": rf"(?:{_LOW_RANK}down|\.lora_A){_NAMED}",
    "up": rf"(?:{_LOW_RANK}up|\.lora_B){_NAMED}",
    "mid": r"\.lora_mid\.weight",
    "embedding_A": r"\.lora_embedding_A",
    "embedding_B": r"\.lora_embedding_B",
    "magnitude": rf"\.lora_magnitude_vector{_NAMED}",
    **{name: rf"\.{name}" for name in ("alpha", "dora_scale", "diff_m", "hada_t1", "hada_t2", "lokr_t2")},
    **{f"{k}_w{i}{p}": rf"\.{k}_w{i}{p}" for k in ("hada", "lokr") for i in "12" for p in ("", "_a", "_b")},
    "diff": r"\.(?:diff|w_norm)",
    "diff_b": r"\.(?:diff_b|b_norm)",
    "new_weight": r"(?:\.base_layer)?\.(?:weight|scale|set_weight)",  # trained whole, beside the factors
    "new_bias": r"(?:\.base_layer)?\.bias",
}
_KEY = re.compile("(?P<layer>.+?)(?:" + "|".join(f"(?P<{role}>{end})" for role, end in _ROLES.items()) + ")")
OTHER_KINDS = {
    "GLoRA": r"\.[ab][12]\.weight$",
    "OFT": r"\.(oft_(blocks|diag|r|R\.weight)|boft_R)$",
    "IA3": r"\.(on_input|ia3_l)$",
    "AdaLoRA": r"\.lora_E$",
}
WHOLE = {"new_weight", "new_bias"}
_BIAS = {"up_bias", "diff_b", "new_bias"}
_BESIDE_FACTORS = {"alpha", "dora_scale", "magnitude", "diff", "diff_m", *WHOLE, *_BIAS}


def read_config(path: Path) -> dict[str, Any]:
    """In a header, each setting may start with its component's name."""
    try:
        beside = config_beside(path)
        config = dict(
            read_json(beside)
            if beside
            else json.loads(read_metadata(path).get("lora_adapter_metadata", "{}"))
        )
    except (ValueError, TypeError):
        raise InputError(
            f"The LoRA {path} is damaged: its header's lora_adapter_metadata is not JSON."
        ) from None
    for key, value in config.items():
        if key.endswith("peft_type") and value and str(value).upper() not in _KINDS:
            raise InputError(f"{path} is an adapter of the kind {value}. Expected LoRA, DoRA, LoHa or LoKr.")
        if key.endswith("init_lora_weights") and str(value).startswith(_CHANGING_THE_BASE):
            raise InputError(
                f"The LoRA {path} began with {value}, which changes the base model too. Save it with PEFT's "
                "path_initial_model_for_weight_conversion."
            )
    return config


def scaling(config: dict[str, Any], component: str, module: str, rank: int | None) -> float | None:
    """Alpha over rank for one module, as PEFT works it out. None if the config does not say."""

    def setting(name: str) -> Any:
        stand_in = (
            f"{component.removesuffix('_2') if component.startswith('transformer') else component}.{name}"
        )
        return config.get(f"{component}.{name}", config.get(stand_in, config.get(name)))

    def own(patterns: str, usual: Any) -> Any:
        found = (v for k, v in (setting(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({k})", module))
        return next(found, usual)

    usual = setting("alpha") if setting("lora_alpha") is None else setting("lora_alpha")
    alpha, rank = own("alpha_pattern", usual), rank or own("rank_pattern", setting("r"))
    if alpha is None and setting("peft_type"):
        raise ValueError("it gives no lora_alpha.")
    return None if alpha is None or not rank else alpha / (rank**0.5 if setting("use_rslora") else rank)


def parse(key: str) -> tuple[str, str | None]:
    """Its layer, and its role there."""
    found = _KEY.fullmatch(key)
    return (found["layer"], found.lastgroup) if found else (key, None)


@dataclass
class Layer:
    name: str  # as the file spells it
    tensors: Tensors = field(default_factory=dict)  # by role
    keys: list[str] = field(default_factory=list)
    scaling: float | None = None  # of the factors' product, where a config gives it and no alpha

    @property
    def rank(self) -> int | None:
        """None for a LoKr of two full matrices."""
        roles = ("down", "embedding_A", "hada_w1_b", "lokr_w2_b", "lokr_w1_b")
        return next((len(self.tensors[role]) for role in roles if role in self.tensors), None)

    @property
    def factor_scale(self) -> float:
        if "alpha" in self.tensors and self.rank:
            return float(self.tensors["alpha"]) / self.rank
        return 1.0 if self.scaling is None else self.scaling

    def targets(self) -> list[str]:
        roles = self.tensors.keys()
        wanted = {
            "weight": roles - _BIAS - {"diff_m"},
            "bias": roles & _BIAS,
            "modulation": roles & {"diff_m"},
        }
        return [target for target, own in wanted.items() if own]

    def applied(self, target: str, old: torch.Tensor, strength: float) -> torch.Tensor:
        """The new value of one of its `targets`. What does not fit raises a ValueError or torch's own."""
        own = {role: tensor.to(old.device, torch.float32) for role, tensor in self.tensors.items()}
        if target == "modulation":
            return old + strength * _shaped(own["diff_m"], old)
        whole, added = ("new_bias", "diff_b") if target == "bias" else ("new_weight", "diff")
        new = old.lerp(_shaped(own[whole], old), strength) if whole in own else old
        new = new + strength * _shaped(own[added], old) if added in own else new
        if target == "bias":
            return (
                new + strength * self.factor_scale * _shaped(own["up_bias"], old) if "up_bias" in own else new
            )
        if not (factors := {role: tensor for role, tensor in own.items() if role not in _BESIDE_FACTORS}):
            if own.keys() & {"dora_scale", "magnitude"} or not own.keys() & {whole, added}:
                raise ValueError("its factors are missing")
            return new
        change = self.factor_scale * _shaped(_product(factors), old)
        if "dora_scale" in own:  # LyCORIS's strength weighs only the change of length
            return (new + change) * (1 + strength * (_stretch(new + change, own["dora_scale"]) - 1))
        new = new + strength * change
        return new * _stretch(new, own["magnitude"].flatten()) if "magnitude" in own else new


def _product(factors: Tensors) -> torch.Tensor:
    def take(role: str) -> torch.Tensor:
        if role not in factors:
            raise ValueError(f"its {role} tensor is missing")
        return factors.pop(role)

    def low_rank(name: str, core: str) -> torch.Tensor:
        if name in factors:
            return take(name)
        first, second = take(f"{name}_a"), take(f"{name}_b")
        return _tucker(take(core), first, second) if core in factors else first @ second.flatten(1)

    kind = min(factors).partition("_")[0]
    if kind == "hada":
        first, second = low_rank("hada_w1", "hada_t1"), low_rank("hada_w2", "hada_t2")
        product = first * _shaped(second, first)
    elif kind == "lokr":
        small, large = low_rank("lokr_w1", ""), low_rank("lokr_w2", "lokr_t2")
        product = torch.kron(small.reshape(*small.shape, *[1] * (large.ndim - 2)), large.contiguous())
    elif kind == "embedding":
        product = (take("embedding_B") @ take("embedding_A")).T
    else:
        up, down = take("up").flatten(1), take("down")
        if "mid" in factors:
            product = _tucker(take("mid"), up.T, down.flatten(1))
        else:
            product = (up @ down.flatten(1)).unflatten(1, down.shape[1:])
    if factors:
        raise ValueError(f"its {min(factors)} tensor belongs to another kind of adapter")
    return product


def _tucker(core: torch.Tensor, outputs: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    return torch.einsum("ab...,ao,bi->oi...", core, outputs, inputs)


def _shaped(change: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A kernel may be flattened into the columns, and an axis of one be added or left out."""
    found, wanted = ([size for size in each.shape if size != 1] for each in (change, like))
    if found != wanted and not (like.ndim > 2 and change.shape == like.flatten(1).shape):
        raise ValueError(f"it has the shape {list(change.shape)}, and the model's is {list(like.shape)}")
    return change.reshape(like.shape)


def _stretch(weight: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """What gives each row its length in `lengths`, or each column if that lies along the second axis."""
    axis = int(lengths.ndim > 1 and len(lengths) == 1 < lengths.numel())
    norms = torch.linalg.vector_norm(weight, dim=[i for i in range(weight.ndim) if i != axis], keepdim=True)
    return _shaped(lengths, norms) / (norms + torch.finfo(torch.float32).eps)
