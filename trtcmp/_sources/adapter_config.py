"""PEFT's settings, which hold its alphas: in adapter_config.json, or in a header that diffusers wrote."""

import json
import re
from pathlib import Path
from typing import Any

from trtcmp._core.errors import InputError
from trtcmp._core.records import read_json
from trtcmp._sources.adapter_files import config_beside
from trtcmp._sources.model_files import read_metadata

_KINDS = ("LORA", "LOHA", "LOKR")
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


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
