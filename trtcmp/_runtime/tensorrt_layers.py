"""What the engine inspector's JSON says of each layer. TensorRT does not document most of it."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

from trtcmp._records import Record

UNKNOWN = "unknown"

Role = Literal["fused attention", "softmax", "reformat", "other"]
Attention = Literal["fused", "partly fused", "not fused", "none", "unknown"]

# Narrowest first. Each is spelled several ways: "Half", "Row major linear FP16 format", "f16".
_SPELLINGS = {
    "nvfp4": "fp4|fp4e2m1|e2m1",
    "int4": "int4",
    "fp8": "fp8|fp8e4m3|e4m3",
    "int8": "int8|i8",
    "fp16": "fp16|half|f16",
    "bf16": "bf16|bfloat16",
    "fp32": "fp32|float|f32|tf32",
}
_ANY = "|".join(_SPELLINGS.values())
# The first type in a kernel's name is that of its input: sm89_xmma_gemm_e4m3f16_e4m3f32_f32_tn_...
_KERNEL = re.compile(rf"xmma_\w*?_({_ANY})(?:{_ANY})_")
_ONNX_NODE = re.compile(r"\[ONNX Layer: (.+?)\](?=[\s\x1e\x1f\[]|$)")
_FUSED_ATTENTION = re.compile(r"_gem[mv]_mha|(?<![a-z])fmha")
_SOFTMAX = re.compile(r"softmax[^/]*$", re.IGNORECASE)
_MATMUL = re.compile(r"matmul[^/]*$", re.IGNORECASE)
# Generated kernels are named after their operations: __myl_TranReshMove_myl3_4 only moves data.
_ONLY_MOVES = re.compile(r"__myl_(Tran?|Resh?|Move?|Cast?)+_")


class EngineLayer(Record):
    """One kernel, or a few, that TensorRT made of some ONNX nodes."""

    name: str
    type: str  # TensorRT's own word: "CaskConvolution", "gemm", "kgen", "Reformat"
    precision: str  # of its operands: "fp8", "int8", "fp16", ... or "unknown"
    time_ms: float | None  # per call; None where the profiler did not report it
    onnx_nodes: tuple[str, ...]
    role: Role


class EngineProfile(Record):
    layers: tuple[EngineLayer, ...]  # in the order in which they run
    total_ms: float  # the layers timed one by one, which is more than the engine's latency
    reformat_ms: float
    attention: Attention
    unfused_softmaxes: tuple[str, ...]  # ONNX nodes


def _narrowest(texts: list[str]) -> str:
    for precision, spellings in _SPELLINGS.items():
        if any(re.search(rf"\b({spellings})\b", text, re.IGNORECASE) for text in texts):
            return precision
    return UNKNOWN


def _precision(layer: dict[str, Any]) -> str:
    """Never from the outputs: an FP8 kernel often writes FP16, and an FP16 one may end by quantizing."""
    if kernel := _KERNEL.search(layer.get("TacticName", "")):
        return _narrowest([kernel[1]])
    # TensorRT 11 split "Format/Datatype" in two.
    inputs = layer.get("Inputs", [])
    return _narrowest([tensor.get("Datatype") or tensor.get("Format/Datatype", "") for tensor in inputs])


def _layer(entry: dict[str, Any], time_ms: float | None) -> EngineLayer:
    name, kind = entry["Name"], entry.get("LayerType", UNKNOWN)
    nodes = tuple(dict.fromkeys(_ONNX_NODE.findall(entry.get("Metadata", ""))))
    softmax = any(map(_SOFTMAX.search, nodes))
    kernel = entry.get("TacticName") or name
    role: Role = "other"
    if name.startswith("{ForeignNode"):
        pass  # a region of many kernels, whose inside is not shown
    elif _FUSED_ATTENTION.search(kernel) or (softmax and len(list(filter(_MATMUL.search, nodes))) >= 2):
        role = "fused attention"
    elif kind == "Reformat" or name.startswith("Reformatting CopyNode") or _ONLY_MOVES.match(name):
        role = "reformat"
    elif softmax:
        role = "softmax"
    precision = UNKNOWN if name.startswith("{ForeignNode") else _precision(entry)
    return EngineLayer(
        name=name, type=kind, precision=precision, time_ms=time_ms, onnx_nodes=nodes, role=role
    )


def read_profile(inspector_json: str, times_ms: Mapping[str, float]) -> EngineProfile:
    """Join the inspector's layers with the profiler's times, by name."""
    # Not strict: the metadata separates its nodes with raw control characters.
    listed = json.loads(inspector_json, strict=False).get("Layers", [])
    # Without detailed verbosity, a layer is only its name.
    entries = [{"Name": entry} if isinstance(entry, str) else entry for entry in listed]
    known = {entry["Name"] for entry in entries}
    entries += [{"Name": name} for name in times_ms if name not in known]
    unclaimed = dict(times_ms)  # layers that share a name share one time, which counts once
    layers = tuple(_layer(entry, unclaimed.pop(entry["Name"], None)) for entry in entries)

    def softmaxes(role: str) -> list[str]:
        nodes = (node for layer in layers if layer.role == role for node in layer.onnx_nodes)
        return list(dict.fromkeys(filter(_SOFTMAX.search, nodes)))

    # The kernels around a fused one can carry its softmax's name as well.
    inside = set(softmaxes("fused attention"))
    unfused = tuple(node for node in softmaxes("softmax") if node not in inside)
    attention: Attention
    if any(layer.role == "fused attention" for layer in layers):
        attention = "partly fused" if unfused else "fused"
    elif unfused:
        attention = "not fused"
    elif any(layer.name.startswith("{ForeignNode") for layer in layers):
        attention = "unknown"
    else:
        attention = "none" if any(layer.onnx_nodes for layer in layers) else "unknown"
    return EngineProfile(
        layers=layers,
        total_ms=sum(times_ms.values()),
        reformat_ms=sum(layer.time_ms or 0 for layer in layers if layer.role == "reformat"),
        attention=attention,
        unfused_softmaxes=unfused,
    )
