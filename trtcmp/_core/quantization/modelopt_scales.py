"""Reading the precisions, activation ranges and smoothing of a checkpoint that ModelOpt quantized."""

import torch

from trtcmp._bundle.model_ref import ModelRef
from trtcmp._config.precisions import FP8, NVFP4, PRECISIONS
from trtcmp._core.loaders.modelopt_files import UNCALIBRATED, PrecisionsByComponent
from trtcmp._core.loaders.modelopt_state import Checkpoint, checkpoints
from trtcmp._core.quantization.quantizers import Scales, to_scale
from trtcmp._util.errors import InputError

_ATTENTION_QUANTIZERS = {"query": "q_bmm_quantizer", "key": "k_bmm_quantizer", "value": "v_bmm_quantizer"}
_UNSUPPORTED = {"_unsigned": "unsigned", "_dynamic": "dynamic", "_bias": "offset"}
_SUPPORTED_TENSORS = {"_amax", "_pre_quant_scale"}


def survey(source: ModelRef, user_pipeline: object) -> PrecisionsByComponent:
    """Return the precision of each quantized module in each component, and refuse what cannot be built.

    `user_pipeline` is a quantized one in memory. If it is None, the checkpoints are read from `source`.
    """
    return {name: _modules(checkpoint) for name, checkpoint in checkpoints(source, user_pipeline).items()}


def layer_scales(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Scales:
    precision = _precision(checkpoint, f"{name}.weight_quantizer")
    input_scale, weight_scale = (
        to_scale(_amax(checkpoint, f"{name}.{role}_quantizer"), precision, dtype)
        for role in ("input", "weight")
    )
    smoothing = checkpoint.smoothing(f"{name}.input_quantizer")
    smoothing = None if smoothing is None else smoothing.to(dtype).float()
    return Scales(precision, input_scale, weight_scale, smoothing)


def attention_amax(checkpoint: Checkpoint, name: str, sqrt_scale: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the amax of an attention's query, key and value as the graph rounds them.

    ModelOpt measures query and key before `sqrt_scale` multiplies them, and the graph rounds them after.
    """
    return {
        role: _amax(checkpoint, f"{name}.{quantizer}") * (1 if role == "value" else sqrt_scale)
        for role, quantizer in _ATTENTION_QUANTIZERS.items()
    }


def _modules(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the precision of each quantized layer and attention, and "other" for any further quantizer."""
    enabled = {name for name, state in checkpoint.quantizers.items() if not state.get("_disabled")}
    modules = {}
    for module in dict.fromkeys(name.rpartition(".")[0] for name in checkpoint.quantizers):
        weight = checkpoint.tensors.get(f"{module}.weight")
        is_layer = f"{module}.weight_quantizer" in checkpoint.quantizers and weight is not None
        roles = ("input_quantizer", "weight_quantizer") if is_layer else tuple(_ATTENTION_QUANTIZERS.values())
        names = [f"{module}.{role}" for role in roles]
        if not enabled & set(names):
            continue
        precisions = {name: _precision(checkpoint, name) if name in enabled else "16 bits" for name in names}
        precision, *others = set(precisions.values())
        if others or not (is_layer or precision == FP8.name):
            listed = ", ".join(f"{name.rpartition('.')[2]} in {kind}" for name, kind in precisions.items())
            raise _refusal(module, f"has its {listed}")
        number = PRECISIONS[precision]
        if weight is not None and number.for_layer(weight.shape) != number:
            raise _refusal(
                module, f"is in NVFP4, which needs a Linear with a multiple of {NVFP4.block} inputs"
            )
        calibrated = all(f"{name}._amax" in checkpoint.tensors for name in names)
        modules[module] = precision if calibrated else UNCALIBRATED
        enabled -= {*names, f"{module}.softmax_quantizer"}
    # The presets leave a softmax quantizer on, which does nothing without those of query, key and value.
    return modules | {name: "other" for name in sorted(enabled) if not name.endswith("softmax_quantizer")}


def _precision(checkpoint: Checkpoint, name: str) -> str:
    """Return a quantizer's precision. Refuse any setting that Q/DQ nodes cannot express."""
    state = checkpoint.quantizers[name]
    if state.get("is_sequential_quantizer"):
        raise _refusal(name, "is a sequence of quantizers")
    if not state.get("_fake_quant", True):
        raise InputError(f"{name} has packed its weights. Save the model before mtq.compress.")
    bits, blocks = state.get("_num_bits"), state.get("_block_sizes") or {}
    bits = tuple(bits) if isinstance(bits, list) else bits
    precision = next((number.name for number in PRECISIONS.values() if number.bits == bits), None)
    block_format = (blocks.get(-1), blocks.get("type"), tuple(blocks.get("scale_bits") or ()))
    if precision is None or (
        block_format != (NVFP4.block, "dynamic", (4, 3)) if PRECISIONS[precision].block else blocks
    ):
        raise _refusal(name, f"has num_bits {bits} and block_sizes {blocks or None}")
    features = [word for key, word in _UNSUPPORTED.items() if state.get(key)]
    rotate = state.get("_rotate")  # a bool, or a dict or config object with "enable"
    if rotate.get("enable") if isinstance(rotate, dict) else getattr(rotate, "enable", rotate):
        features.append("rotated")
    metadata = state.get("_pytorch_state_metadata", {})
    features += sorted({*metadata.get("buffers", ()), *metadata.get("params", ())} - _SUPPORTED_TENSORS)
    if features:
        raise _refusal(name, f"has unsupported features ({', '.join(features)})")
    if (amax := checkpoint.tensors.get(f"{name}._amax")) is not None:
        by_row = name.endswith("weight_quantizer") and state.get("_axis") in (0, (0,), [0])
        if amax.numel() > 1 and (PRECISIONS[precision].block or not by_row):
            raise _refusal(name, f"has an amax along axis {state.get('_axis')}")
        if not (amax.isfinite() & (amax >= 0)).all():
            raise InputError(f"{name} has an amax that is negative or not finite. Calibrate the model again.")
    return precision


def _amax(checkpoint: Checkpoint, quantizer: str) -> torch.Tensor:
    return checkpoint.tensors[f"{quantizer}._amax"].detach().float().cpu().squeeze()


def _refusal(name: str, problem: str) -> InputError:
    return InputError(
        f"ModelOpt's {name} {problem}. trtcmp builds layers whose input and weight are both in INT8, FP8 or "
        "NVFP4, and attention in FP8. Turn the others off with mtq.disable_quantizer, "
        "or build the original model."
    )
