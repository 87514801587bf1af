"""Parses what the engine inspector, or TensorRT-RTX's build log, says of each layer.

Most of the names and fields are undocumented.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse
from math import ceil, prod
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Required, TypedDict, cast

from trtcmp._bundle.signature import TensorSpec, WeightInput
from trtcmp._config.precisions import FORMATS, UNKNOWN
from trtcmp._core.compiler.dynamic_sizes import ListedKernel, ListedTensor, NodeValue, count_values
from trtcmp._util.records import Record

if TYPE_CHECKING:
    import tensorrt

Role = Literal["fused attention", "softmax", "reformat", "other"]
Attention = Literal["fused", "partly fused", "not fused", "none", "unknown"]

_OTHER_BITS = {"int64": 64, "bool": 8, "uint8": 8}
_ANY_FORMAT = "|".join(fmt.spellings for fmt in FORMATS.values())
# The first type in a kernel's name is that of its input: sm89_xmma_gemm_e4m3f16_e4m3f32_f32_tn_...
_KERNEL = re.compile(rf"xmma_\w*?_({_ANY_FORMAT})(?:{_ANY_FORMAT})_")
_ONNX_NODE = re.compile(r"\[ONNX Layer: (.+?)\](?=[\s\x1e\x1f\[]|$)")
_FUSED_ATTENTION = re.compile(r"_gem[mv]_mha|(?<![a-z])fmha")
_SOFTMAX = re.compile(r"softmax[^/]*$", re.IGNORECASE)
_MATMUL = re.compile(r"matmul[^/]*$", re.IGNORECASE)
# Generated kernels are named after their operations: __myl_TranReshMove_myl3_4 only moves data.
_ONLY_MOVES = re.compile(r"__myl_(Tran?|Resh?|Move?|Cast?)+_")
# __myl_CastMulFc_myl0_2 may read 8 bits, but it dequantizes them before it multiplies.
_WIDENS_FIRST = re.compile(r"__myl_[A-Za-z]*Cast[A-Za-z]*(Fc|Corr|MulSum)")

_TENSOR_FIELDS = ("Inputs", "Constants", "Outputs")
_LOGGED_LAYER = re.compile(
    r"^Name: (?P<Name>.*?), LayerType: (?P<LayerType>\w+), Inputs: (?P<Inputs>.*?), "
    r"(?:Constants: (?P<Constants>.*?), )?Outputs: (?P<Outputs>.*?), TacticName: (?P<TacticName>.*?), "
    r".*?Metadata: ?(?P<Metadata>.*)$",
    re.MULTILINE,
)
_LOGGED_TENSOR = re.compile(r"Name: (.*?), .*?Dimensions: (\[.*?\]).*?Datatype: (\w+)")
_LOGGED_SCRATCH = re.compile(r"Max Scratch Memory: (\d+) bytes")


class _Tensor(TypedDict, total=False):
    """A tensor as the inspector describes it. Before TensorRT 11, its type is under "Format/Datatype"."""

    Name: str
    Dimensions: list[int]
    Datatype: str


class _Weights(TypedDict, total=False):
    Count: int
    Type: str


class _Layer(TypedDict, total=False):
    """A layer as the inspector describes it."""

    Name: Required[str]
    LayerType: str
    TacticName: str
    Metadata: str
    Inputs: list[_Tensor]
    Constants: list[_Tensor]
    Outputs: list[_Tensor]
    Weights: _Weights
    Bias: _Weights


class EngineLayer(Record):
    """One kernel, or a few, that TensorRT made of some ONNX nodes."""

    name: str
    type: str  # TensorRT's own word: "CaskConvolution", "gemm", "kgen", "Reformat"
    precision: str  # of its operands: a format's name, or UNKNOWN
    time_ms: float | None  # per call; None where the profiler did not report it
    onnx_nodes: tuple[str, ...]
    role: Role
    activation_bytes: int | None = None  # its inputs and outputs but weights; None if a size is not fixed
    weight_bytes: int | None = None


class EngineProfile(Record):
    """An engine's layers, with their times if it was profiled, and whether its attention is fused."""

    layers: tuple[EngineLayer, ...]  # in the order in which they run
    total_ms: float  # the layers timed one by one, which is more than the engine's latency
    reformat_ms: float
    attention: Attention
    unfused_softmaxes: tuple[str, ...]  # ONNX nodes
    scratch_bytes: int | None = None


def _narrowest(texts: list[str]) -> str:
    """Return the narrowest number format that any of the texts names.

    TensorRT spells each in several ways: "Half", "Row major linear FP16 format", "f16".
    """
    for precision, fmt in FORMATS.items():
        if any(re.search(rf"\b({fmt.spellings})\b", text, re.IGNORECASE) for text in texts):
            return precision
    return UNKNOWN


def _precision(layer: _Layer) -> str:
    """Return the format that a layer computes in.

    Its outputs do not show that: an FP8 kernel often writes FP16, and an FP16 one may end by quantizing.
    """
    if kernel := _KERNEL.search(layer.get("TacticName", "")):
        return _narrowest([kernel[1]])
    if _WIDENS_FIRST.match(layer["Name"]):
        tensors = [*layer.get("Inputs", []), *layer.get("Constants", []), *layer.get("Outputs", [])]
        formats = {_narrowest([_datatype(tensor)]) for tensor in tensors}
        return next((wide for wide in ("fp16", "bf16") if wide in formats), "fp32")
    return _narrowest(list(map(_datatype, layer.get("Inputs", []))))


def _datatype(tensor: _Tensor) -> str:
    return tensor.get("Datatype") or str(tensor.get("Format/Datatype", ""))


def _total_bytes(tensors: list[_Tensor]) -> int | None:
    """Return the size of the tensors, or None if one has a dynamic dimension."""
    total = 0
    for tensor in tensors:
        sizes, datatype = tensor.get("Dimensions", [-1]), _datatype(tensor)
        if min(sizes, default=0) < 0:
            return None
        fmt = FORMATS.get(_narrowest([datatype]))
        total += ceil(prod(sizes) * (fmt.width_bits if fmt else _OTHER_BITS.get(datatype.lower(), 32)) / 8)
    return total


def _weights(layer: _Layer) -> list[_Tensor]:
    """Return a layer's weights. Classic TensorRT's convolutions give a count and a type, not constants."""
    counted = [weight for weight in (layer.get("Weights"), layer.get("Bias")) if isinstance(weight, dict)]
    as_tensors = [
        _Tensor(Dimensions=[weight.get("Count", 0)], Datatype=weight.get("Type", "")) for weight in counted
    ]
    return [*layer.get("Constants", []), *filter(_is_weight, layer.get("Inputs", [])), *as_tensors]


def _is_weight(tensor: _Tensor) -> bool:
    return str(tensor.get("Name")).endswith(WeightInput.ENDING)


def _passes_a_size(layer: _Layer) -> bool:
    """Tell whether a layer only hands one dynamic size or stride to a kernel, and has no kernel itself."""
    tensors = [*layer.get("Inputs", []), *layer.get("Outputs", [])]
    is_scalar = all(t.get("Dimensions") == [1] and _datatype(t) == "Int64" for t in tensors)
    return layer.get("LayerType") in ("reshape", "cast") and not layer.get("TacticName") and is_scalar


def _layer(entry: _Layer, time_ms: float | None) -> EngineLayer:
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
    moved = [*filterfalse(_is_weight, entry.get("Inputs", [])), *entry.get("Outputs", [])]
    return EngineLayer(
        name=name,
        type=kind,
        precision=precision,
        time_ms=time_ms,
        onnx_nodes=nodes,
        role=role,
        activation_bytes=_total_bytes(moved) if "Inputs" in entry else None,
        weight_bytes=_total_bytes(_weights(entry)),
    )


def dynamic_shapes(
    network: "tensorrt.INetworkDefinition", inputs: Sequence[TensorSpec]
) -> dict[str, set[NodeValue]]:
    """Return each ONNX node's dynamic values, as they are when the inputs have the bundle's own shapes.

    This fixes the network's input shapes, so it must have been compiled already.
    """
    if not (ranged := {spec.name: spec.shape for spec in inputs if spec.min_shape}):
        return {}
    dynamic = [
        (node, tensor, prod(size for size in tuple(tensor.shape) if size >= 0))
        for layer in map(network.get_layer, range(network.num_layers))
        for node in _ONNX_NODE.findall(layer.metadata)
        for tensor in (
            *map(layer.get_input, range(layer.num_inputs)),
            *map(layer.get_output, range(layer.num_outputs)),
        )
        if tensor is not None and -1 in tuple(tensor.shape)
    ]
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.name in ranged:
            tensor.shape = ranged[tensor.name]
    shapes = defaultdict(set)
    for node, tensor, fixed_values in dynamic:
        if -1 not in (shape := tuple(tensor.shape)):
            shapes[node].add(NodeValue(shape, fixed_values))
    return shapes


def _fill_in_sizes(
    entries: Sequence[_Layer], node_shapes: Mapping[str, set[NodeValue]], inputs: Sequence[TensorSpec]
) -> None:
    """Replace the dimensions of each dynamic tensor with its number of values."""

    def dynamic_tensors(entry: _Layer) -> list[_Tensor]:
        return [tensor for tensor in (*entry["Inputs"], *entry["Outputs"]) if -1 in tensor["Dimensions"]]

    def listed(tensor: _Tensor) -> ListedTensor:
        return ListedTensor(tensor["Name"], tuple(tensor["Dimensions"]))

    for tensor in (tensor for entry in entries for tensor in dynamic_tensors(entry)):
        if tensor["Dimensions"] == [-1] and _datatype(tensor) == "Int32":
            tensor["Dimensions"] = [1]  # a GroupNorm's few counters, which are no value of any node
    kernels = [
        ListedKernel(
            list(map(listed, dynamic_tensors(entry))),
            {shape for node in _ONNX_NODE.findall(entry["Metadata"]) for shape in node_shapes.get(node, ())},
        )
        for entry in entries
    ]
    counts = count_values(kernels, {spec.name: spec.shape for spec in inputs})
    for entry in entries:
        for tensor in dynamic_tensors(entry):
            tensor["Dimensions"] = [counts[listed(tensor)]]


def read_log(
    messages: Iterable[str],
    node_shapes: Mapping[str, set[NodeValue]] | None = None,
    inputs: Sequence[TensorSpec] = (),
) -> EngineProfile:
    """Parse TensorRT-RTX's build log, which has the inspector's fields and needs no GPU.

    A ranged plan's kernels get sizes only with `node_shapes`, which are from `dynamic_shapes`.
    """
    text = "\n".join(messages)
    entries: list[dict[str, Any]] = [match.groupdict("") for match in _LOGGED_LAYER.finditer(text)]
    for entry in entries:
        for field in _TENSOR_FIELDS:
            tensors = _LOGGED_TENSOR.findall(entry[field])
            entry[field] = [
                {"Name": name, "Dimensions": json.loads(sizes), "Datatype": kind}
                for name, sizes, kind in tensors
            ]
    if node_shapes:
        _fill_in_sizes(cast(list[_Layer], entries), node_shapes, inputs)
    scratch_bytes = max(map(int, _LOGGED_SCRATCH.findall(text)), default=None)
    return read_profile(json.dumps({"Layers": entries}), {}, scratch_bytes)


def read_inspector(
    trt: ModuleType,
    engine: "tensorrt.ICudaEngine",
    context: "tensorrt.IExecutionContext | None",
    times_ms: Mapping[str, float],
) -> EngineProfile:
    """Ask the engine inspector for the layers, at the shapes of `context` if there is one.

    The profile has no layers if the inspector gives no answer.
    """
    text = None
    if inspector := engine.create_engine_inspector():  # it points into the context, so it must go first
        inspector.execution_context = context
        text = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
    return read_profile(text or "{}", times_ms if text else {}, engine.device_memory_size_v2)


def read_profile(
    inspector_json: str, times_ms: Mapping[str, float], scratch_bytes: int | None = None
) -> EngineProfile:
    """Join the inspector's layers with the profiler's times, by name."""
    # Not strict: the metadata separates its nodes with raw control characters.
    listed = json.loads(inspector_json, strict=False).get("Layers", [])
    # Without detailed verbosity, a layer is only its name.
    entries: list[_Layer] = [{"Name": entry} if isinstance(entry, str) else entry for entry in listed]
    known = {entry["Name"] for entry in entries}
    entries = [entry for entry in entries if not _passes_a_size(entry)]
    entries += [_Layer(Name=name) for name in times_ms if name not in known]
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
    else:
        hidden = any(layer.name.startswith("{ForeignNode") for layer in layers)
        attention = "none" if any(layer.onnx_nodes for layer in layers) and not hidden else "unknown"
    return EngineProfile(
        layers=layers,
        total_ms=sum(times_ms.values()),
        reformat_ms=sum(layer.time_ms or 0 for layer in layers if layer.role == "reformat"),
        attention=attention,
        unfused_softmaxes=unfused,
        scratch_bytes=scratch_bytes,
    )
