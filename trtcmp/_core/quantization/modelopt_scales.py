"""The layers, ranges and smoothing of a checkpoint that ModelOpt quantized."""

from collections.abc import Mapping
from typing import Any

import torch

from trtcmp._bundle.model_ref import ModelRef
from trtcmp._config.precisions import FP8, NVFP4, PRECISIONS
from trtcmp._core.loaders.modelopt_files import UNCALIBRATED, Found
from trtcmp._core.loaders.modelopt_state import Checkpoint, checkpoints
from trtcmp._core.quantization.quantizers import Scales, to_scale
from trtcmp._util.errors import InputError

_ATTENTION = {"query": "q_bmm_quantizer", "key": "k_bmm_quantizer", "value": "v_bmm_quantizer"}
_UNSUPPORTED = {"_unsigned": "unsigned", "_dynamic": "dynamic", "_bias": "offset"}


def survey(source: ModelRef, given: Any) -> Found:
    """The precision of each quantized module in each component. Refuses what no graph here can hold."""
    return {name: _modules(checkpoint) for name, checkpoint in checkpoints(source, given).items()}


def layer_scales_from(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Scales:
    precision = _precision(checkpoint, f"{name}.weight_quantizer")
    ranges = (_amax(checkpoint, f"{name}.{role}_quantizer") for role in ("input", "weight"))
    input_scale, weight_scale = (to_scale(amax, precision, dtype) for amax in ranges)
    smoothing = checkpoint.smoothing(f"{name}.input_quantizer")
    smoothing = None if smoothing is None else smoothing.to(dtype).float()
    return Scales(precision, input_scale, weight_scale, smoothing)


def attention_ranges(checkpoint: Checkpoint, name: str, root: torch.Tensor) -> dict[str, torch.Tensor]:
    """ModelOpt measures query and key before `root` multiplies them, and the graph rounds them after."""
    return {
        f"amax/{name}/{role}": _amax(checkpoint, f"{name}.{quantizer}") * (1 if role == "value" else root)
        for role, quantizer in _ATTENTION.items()
    }


def _modules(checkpoint: Checkpoint) -> dict[str, str]:
    enabled = {name for name, state in checkpoint.quantizers.items() if not state.get("_disabled")}
    found = {}
    for module in dict.fromkeys(name.rpartition(".")[0] for name in checkpoint.quantizers):
        weight = checkpoint.tensors.get(f"{module}.weight")
        is_layer = f"{module}.weight_quantizer" in checkpoint.quantizers and weight is not None
        roles = ("input_quantizer", "weight_quantizer") if is_layer else tuple(_ATTENTION.values())
        names = [f"{module}.{role}" for role in roles]
        if not enabled & set(names):
            continue
        precisions = {name: _precision(checkpoint, name) if name in enabled else "16 bits" for name in names}
        precision, *others = set(precisions.values())
        if others or not (is_layer or precision == FP8.name):
            listed = ", ".join(f"{name.rpartition('.')[2]} in {each}" for name, each in precisions.items())
            raise _refusal(module, f"has its {listed}")
        number = PRECISIONS[precision]
        if weight is not None and number.for_layer(weight.shape) != number:
            raise _refusal(module, f"is in NVFP4, but is no Linear layer with whole blocks of {NVFP4.block}")
        calibrated = all(f"{name}._amax" in checkpoint.tensors for name in names)
        found[module] = precision if calibrated else UNCALIBRATED
        enabled -= {*names, f"{module}.softmax_quantizer"}
    # The presets leave a softmax quantizer on, which does nothing without the query's, key's and value's.
    return found | {name: "other" for name in sorted(enabled) if not name.endswith("softmax_quantizer")}


def _precision(checkpoint: Checkpoint, name: str) -> str:
    state = checkpoint.quantizers[name]
    if state.get("is_sequential_quantizer"):
        raise _refusal(name, "rounds twice")
    if not state.get("_fake_quant", True):
        raise InputError(f"{name} has packed its weights. Save the model before mtq.compress.")
    bits, blocks = state.get("_num_bits"), state.get("_block_sizes") or {}
    bits = tuple(bits) if isinstance(bits, list) else bits
    precision = next((each for each, number in PRECISIONS.items() if number.bits == bits), None)
    in_blocks = (blocks.get(-1), blocks.get("type"), tuple(blocks.get("scale_bits") or ()))
    if precision is None or (
        in_blocks != (NVFP4.block, "dynamic", (4, 3)) if PRECISIONS[precision].block else blocks
    ):
        raise _refusal(name, f"has num_bits {bits} and block_sizes {blocks or None}")
    odd = [word for key, word in _UNSUPPORTED.items() if state.get(key)] + ["rotated"] * _rotates(state)
    buffers = state.get("_pytorch_state_metadata", {})
    held = {*buffers.get("buffers", ()), *buffers.get("params", ())}
    if odd := odd + sorted(held - {"_amax", "_pre_quant_scale"}):
        raise _refusal(name, f"is of another kind ({', '.join(odd)})")
    if (amax := checkpoint.tensors.get(f"{name}._amax")) is not None:
        by_row = name.endswith("weight_quantizer") and state.get("_axis") in (0, (0,), [0])
        if amax.numel() > 1 and (PRECISIONS[precision].block or not by_row):
            raise _refusal(name, f"has ranges along axis {state.get('_axis')}")
        if not (amax.isfinite() & (amax >= 0)).all():
            raise InputError(f"{name} has a range that is negative or not finite. Calibrate the model again.")
    return precision


def _rotates(state: Mapping[str, Any]) -> bool:
    rotate = state.get("_rotate")
    return bool(rotate.get("enable") if isinstance(rotate, dict) else getattr(rotate, "enable", rotate))


def _amax(checkpoint: Checkpoint, quantizer: str) -> torch.Tensor:
    return checkpoint.tensors[f"{quantizer}._amax"].detach().float().cpu().squeeze()


def _refusal(name: str, problem: str) -> InputError:
    return InputError(
        f"ModelOpt's {name} {problem}. trtcmp builds layers whose input and weight are both in INT8, FP8 or "
        "NVFP4, and attention in FP8. Turn the others off with mtq.disable_quantizer, "
        "or build the original model."
    )
