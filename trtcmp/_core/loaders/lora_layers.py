"""One layer of a LoRA, DoRA, LoHa or LoKr: its tensors' roles, its scaling, and its change to a weight."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from trtcmp._core.loaders.key_maps import Tensors
from trtcmp._core.loaders.lora_files import peft_config_file
from trtcmp._core.loaders.model_files import read_metadata
from trtcmp._util.errors import InputError
from trtcmp._util.records import read_json

# How the key of a tensor ends, for each role that it can have in its layer.
_ADAPTER_NAME = r"(?:\.(?!bias)\w+)??(?:\.weight)?"  # PEFT may leave the adapter's name in the key
_LORA = r"(?:\.lora_|[._]lora\.|\.lora_linear_layer\.)"
_ROLES = {
    "up_bias": r"\.lora_(?:B|up)(?:\.\w+)?\.bias",
    "down": rf"(?:{_LORA}down|\.lora_A){_ADAPTER_NAME}",
    "up": rf"(?:{_LORA}up|\.lora_B){_ADAPTER_NAME}",
    "mid": r"\.lora_mid\.weight",
    "embedding_A": r"\.lora_embedding_A",
    "embedding_B": r"\.lora_embedding_B",
    "magnitude": rf"\.lora_magnitude_vector{_ADAPTER_NAME}",
    **{name: rf"\.{name}" for name in ("alpha", "dora_scale", "diff_m", "hada_t1", "hada_t2", "lokr_t2")},
    **{
        matrix + factor: rf"\.{matrix}{factor}"
        for matrix in ("hada_w1", "hada_w2", "lokr_w1", "lokr_w2")
        for factor in ("", "_a", "_b")
    },
    "diff": r"\.(?:diff|w_norm)",
    "diff_b": r"\.(?:diff_b|b_norm)",
    "new_weight": r"(?:\.base_layer)?\.(?:weight|scale|set_weight)",
    "new_bias": r"(?:\.base_layer)?\.bias",
}
_KEY = re.compile("(?P<layer>.+?)(?:" + "|".join(f"(?P<{role}>{end})" for role, end in _ROLES.items()) + ")")
REPLACING_ROLES = {"new_weight", "new_bias"}  # tensors that were trained in full, and replace the model's
_BIAS_ROLES = {"up_bias", "diff_b", "new_bias"}
_NON_FACTOR_ROLES = {"alpha", "dora_scale", "magnitude", "diff", "diff_m", *REPLACING_ROLES, *_BIAS_ROLES}

_PEFT_TYPES = ("LORA", "LOHA", "LOKR")
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
# Each kind of adapter that is not supported is recognized by a key that only it has.
_OTHER_KINDS = {
    "GLoRA": r"\.[ab][12]\.weight$",
    "OFT": r"\.(oft_(blocks|diag|r|R\.weight)|boft_R)$",
    "IA3": r"\.(on_input|ia3_l)$",
    "AdaLoRA": r"\.lora_E$",
}
_EXPECTED_KINDS = "Expected LoRA, DoRA, LoHa or LoKr."


@dataclass
class Layer:
    """The tensors that an adapter holds for one module of the model."""

    name: str  # as the file spells it
    tensors: Tensors = field(default_factory=dict)  # by role
    keys: dict[str, str] = field(default_factory=dict)  # of those tensors in the file, by role
    scaling: float | None = None  # from the adapter's config. An alpha tensor takes precedence.

    @property
    def lora_rank(self) -> int | None:
        """The factors' inner size. It is None for a LoKr of two full matrices, or without any factors."""
        roles = ("down", "embedding_A", "hada_w1_b", "lokr_w2_b", "lokr_w1_b")
        return next((len(self.tensors[role]) for role in roles if role in self.tensors), None)

    @property
    def factor_scale(self) -> float:
        """The number by which the product of the factors is multiplied."""
        if "alpha" in self.tensors and self.lora_rank:
            return float(self.tensors["alpha"]) / self.lora_rank
        return 1.0 if self.scaling is None else self.scaling

    def targets(self) -> list[str]:
        """List what the layer changes in its module: the weight, the bias, or Wan's modulation table."""
        roles = self.tensors.keys()
        roles_by_target = {
            "weight": roles - _BIAS_ROLES - {"diff_m"},
            "bias": roles & _BIAS_ROLES,
            "modulation": roles & {"diff_m"},
        }
        return [target for target, target_roles in roles_by_target.items() if target_roles]

    def applied(self, target: str, old: torch.Tensor, strength: float) -> torch.Tensor:
        """Return the new value of one of the `targets`, given its `old` one in FP32.

        Tensors that do not match raise a ValueError, or one of torch's errors.
        """
        tensors = {role: tensor.to(old.device, torch.float32) for role, tensor in self.tensors.items()}
        if target == "modulation":
            return old + strength * _reshaped(tensors["diff_m"], old)
        replacement, difference = ("new_bias", "diff_b") if target == "bias" else ("new_weight", "diff")
        new = old.lerp(_reshaped(tensors[replacement], old), strength) if replacement in tensors else old
        if difference in tensors:
            new = new + strength * _reshaped(tensors[difference], old)
        if target == "bias":
            if "up_bias" in tensors:
                return new + strength * self.factor_scale * _reshaped(tensors["up_bias"], old)
            return new
        if not (factors := {role: t for role, t in tensors.items() if role not in _NON_FACTOR_ROLES}):
            if tensors.keys() & {"dora_scale", "magnitude"} or not tensors.keys() & {replacement, difference}:
                raise ValueError("its factors are missing")
            return new
        change = self.factor_scale * _reshaped(_multiply_factors(factors), old)
        if "dora_scale" in tensors:  # in LyCORIS's DoRA, the strength applies only to the change of norm
            return (new + change) * (1 + strength * (_norm_ratio(new + change, tensors["dora_scale"]) - 1))
        new = new + strength * change
        return new * _norm_ratio(new, tensors["magnitude"].flatten()) if "magnitude" in tensors else new


def group_layers(tensors: Tensors, path: Path) -> tuple[list[Layer], list[str]]:
    """Group a file's tensors into layers. Also return the keys that have no known role."""
    layers: dict[str, Layer] = {}
    unknown_keys = []
    for key, tensor in tensors.items():
        if (match := _KEY.fullmatch(key)) and (role := match.lastgroup):
            layer = layers.setdefault(match["layer"], Layer(match["layer"]))
            if role in layer.tensors:
                raise InputError(
                    f"The LoRA {path} has two {role} tensors for {layer.name}. Save one adapter in a file."
                )
            layer.tensors[role], layer.keys[role] = tensor, key
        else:
            unknown_keys.append(key)
    return list(layers.values()), unknown_keys


def refuse_other_kinds(path: Path, keys: Collection[str]) -> None:
    """Refuse a file whose keys show it to be a kind of adapter that is not supported."""
    for kind, pattern in _OTHER_KINDS.items():
        if key := next(filter(re.compile(pattern).search, keys), None):
            raise InputError(f"{path} is an adapter of the kind {kind} ({key}). {_EXPECTED_KINDS}")


def read_config(path: Path) -> dict[str, object]:
    """Read an adapter's PEFT settings from the config beside it, or else from its metadata.

    In the metadata, where diffusers saves them, a setting's name may start with that of its component.
    """
    try:
        if config_file := peft_config_file(path):
            config = read_json(config_file)
        else:
            config = dict(json.loads(read_metadata(path).get("lora_adapter_metadata", "{}")))
    except (ValueError, TypeError):
        raise InputError(
            f"The LoRA {path} is damaged: its header's lora_adapter_metadata is not JSON."
        ) from None
    for key, value in config.items():
        if key.endswith("peft_type") and value and str(value).upper() not in _PEFT_TYPES:
            raise InputError(f"{path} is an adapter of the kind {value}. {_EXPECTED_KINDS}")
        if key.endswith("init_lora_weights") and str(value).startswith(_INITS_THAT_CHANGE_THE_BASE):
            raise InputError(
                f"The LoRA {path} began with {value}, which changes the base model too. Save it with PEFT's "
                "path_initial_model_for_weight_conversion."
            )
    return config


def configured_scaling(
    config: Mapping[str, object], component: str, module: str, lora_rank: int | None
) -> float | None:
    """Return alpha over the LoRA rank for one module, as PEFT computes it. None if the config is silent."""
    # A LoRA that was saved for Wan 2.2's first transformer may be loaded into the second.
    fallback = "transformer" if component == "transformer_2" else component

    def setting(name: str) -> Any:
        return config.get(f"{component}.{name}", config.get(f"{fallback}.{name}", config.get(name)))

    def overridden(name: str, default: float | None) -> float | None:
        overrides = (setting(name) or {}).items()
        return next((value for key, value in overrides if re.fullmatch(rf"(.*\.)?({key})", module)), default)

    alpha = overridden("alpha_pattern", setting("alpha" if setting("lora_alpha") is None else "lora_alpha"))
    divisor = lora_rank or overridden("rank_pattern", setting("r"))
    if alpha is None and setting("peft_type"):
        raise ValueError("it gives no lora_alpha.")
    if alpha is None or not divisor:
        return None
    return alpha / (divisor**0.5 if setting("use_rslora") else divisor)


def _multiply_factors(factors: Tensors) -> torch.Tensor:
    """Multiply a layer's factors out into the change of its weight. Each must be used exactly once."""

    def take(role: str) -> torch.Tensor:
        if role not in factors:
            raise ValueError(f"its {role} tensor is missing")
        return factors.pop(role)

    def matrix(role: str, tucker_core: str) -> torch.Tensor:
        """Take one of LyCORIS's matrices, which is stored in full, as two factors, or with a Tucker core."""
        if role in factors:
            return take(role)
        first, second = take(f"{role}_a"), take(f"{role}_b")
        return (
            _tucker(take(tucker_core), first, second) if tucker_core in factors else first @ second.flatten(1)
        )

    kind = min(factors).partition("_")[0]
    if kind == "hada":
        first, second = matrix("hada_w1", "hada_t1"), matrix("hada_w2", "hada_t2")
        product = first * _reshaped(second, first)
    elif kind == "lokr":
        small, large = matrix("lokr_w1", ""), matrix("lokr_w2", "lokr_t2")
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
    """Rebuild a convolution's weight from its Tucker decomposition."""
    return torch.einsum("ab...,ao,bi->oi...", core, outputs, inputs)


def _reshaped(change: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Give `change` the shape of `like`. They may differ only in axes of size 1, or by a flattened kernel."""
    actual, expected = ([size for size in tensor.shape if size != 1] for tensor in (change, like))
    if actual != expected and not (like.ndim > 2 and change.shape == like.flatten(1).shape):
        raise ValueError(f"it has the shape {list(change.shape)}, and the model's is {list(like.shape)}")
    return change.reshape(like.shape)


def _norm_ratio(weight: torch.Tensor, magnitudes: torch.Tensor) -> torch.Tensor:
    """Return DoRA's factors, which bring the norm of each row of `weight` to its entry in `magnitudes`.

    If `magnitudes` lies along the second axis, it is for the columns.
    """
    axis = int(magnitudes.ndim > 1 and len(magnitudes) == 1 < magnitudes.numel())
    norms = torch.linalg.vector_norm(weight, dim=[i for i in range(weight.ndim) if i != axis], keepdim=True)
    return _reshaped(magnitudes, norms) / (norms + torch.finfo(torch.float32).eps)
