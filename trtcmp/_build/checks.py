"""Checks each exported graph against PyTorch's outputs, before any more work is built on it."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from pydantic import JsonValue
from safetensors.numpy import load_file

from trtcmp._bundle.calls import EXPECTED, load_group
from trtcmp._bundle.manifest import Component
from trtcmp._bundle.signature import RANK, Signature
from trtcmp._config.precisions import NAMES, TOLERANCES
from trtcmp._core.device.memory import on_best_device
from trtcmp._core.graph.editing import DTYPES, operand, producer, subgraph
from trtcmp._core.graph.evaluation import Evaluator
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.layers import BLOCK, QUANTIZING_OPS, quantized_nodes, spans_of
from trtcmp._core.graph.session import SplitSession, open_session
from trtcmp._core.pipelines.calls import first_difference
from trtcmp._runtime.engine import Tensors
from trtcmp._runtime.piecewise_decoder import decode_in_pieces
from trtcmp._util.console import counted
from trtcmp._util.errors import StageError

# A correct layer differs from ModelOpt's only where a stray value is rounded the other way. One that was left
# unquantized, or has a wrong scale, differs by about as much as quantization itself changes it.
_SHARE_OF_QUANTIZATION_ERROR = 0.3
_FP32_NOISE = 1e-4
# A decoder's errors, such as banding, are the same in every picture. At this PSNR they are 2.5 levels of 255.
_HARMLESS_DECODER_DB = 40
# What messages call each of the calls that an export leaves for its check.
_CALLS = {
    "small": "small call",
    "own": "call of the bundle's own size",
    "least": "smallest call of its ranges",
    "most": "largest call of its ranges",
}

_Run = Callable[[Tensors, torch.device], Tensors]  # answers a component's call on a device


def check_graphs(
    component: Component, paths: Mapping[str, Path], load_vae: Callable[[], torch.nn.Module]
) -> dict[str, JsonValue]:
    """Check a component's graphs, which are now at `paths`, and return the errors that were measured."""
    onnx, signature = paths[component.onnx], component.call_signature
    if component.precision:
        return check_quantized(onnx, component.quantized, component.dtype)
    run = _in_pieces(component, paths, load_vae()) if component.pieces else None
    return check_reference(onnx, signature, component.dtype, component.ranks, run)


def try_quantized_decoder(
    component: Component,
    paths: Mapping[str, Path],
    load_vae: Callable[[], torch.nn.Module],
    golden_calls: Path,
) -> dict[str, JsonValue]:
    """Decode a real sample's latents with a quantized decoder, and refuse one that visibly changes it."""
    run = _in_pieces(component, paths, load_vae()) if component.pieces else _evaluated(paths[component.onnx])
    decoded = on_best_device("the decoder's trial", partial(run, load_group(golden_calls, "0/input")))
    name, expected = next(iter(load_group(golden_calls, "0/output").items()))
    error = (decoded[name].float().cpu().clamp(-1, 1) - expected.float().clamp(-1, 1)) / 2
    psnr_db = -10 * error.square().mean().clamp(min=1e-10).log10().item()
    if not psnr_db >= _HARMLESS_DECODER_DB:
        raise StageError(
            f"In {component.precision}, the VAE's decoder alone takes a sample to {psnr_db:.1f} dB of "
            f"PyTorch's, and a harmless one keeps {_HARMLESS_DECODER_DB} dB. Leave it in 16 bits, with "
            f"--component-precision vae_decoder={NAMES[component.dtype]}."
        )
    return {"decoded_psnr_db": psnr_db}


def _evaluated(onnx: Path, ranks: int = 1) -> _Run:
    """Return a function that runs a graph in FP32, on all of its ranks."""
    model = load_graph(onnx)
    return lambda feeds, device: Evaluator(model, device).run(
        *({**feeds, RANK: torch.tensor([rank])} for rank in range(ranks))
    )


def _in_pieces(component: Component, paths: Mapping[str, Path], vae: torch.nn.Module) -> _Run:
    """Return a function that runs the VAE's whole `decode` on a component's graphs."""
    runs = {path: _evaluated(file) for path, file in paths.items()}

    def run(feeds: Tensors, device: torch.device) -> Tensors:
        return decode_in_pieces(vae, component, lambda graph, piece: runs[graph.onnx](piece, device), feeds)

    return run


def check_reference(
    onnx: Path, signature: Signature, dtype: str, ranks: int = 1, run: _Run | None = None
) -> dict[str, JsonValue]:
    """Check an unquantized graph against PyTorch on calls that it was not traced on. Return the errors.

    `run` answers those calls, if the graph does not do so by itself.
    """
    session_class = SplitSession if ranks > 1 else open_session
    session_class(load_graph(onnx), onnx.parent, optimize=False)  # refuses a graph that is not valid ONNX
    run, tensors = run or _evaluated(onnx, ranks), load_file(onnx.with_name(EXPECTED))
    labels = {key.split("/")[0] for key in tensors}

    def error(label: str) -> float:
        feeds = {
            spec.name: torch.from_numpy(tensors[f"{label}/input/{spec.name}"]) for spec in signature.arguments
        }

        def answer(device: torch.device) -> list[np.ndarray]:
            values = run(feeds, device)
            return [values[spec.name].float().cpu().numpy() for spec in signature.outputs]

        try:
            outputs = on_best_device(f"the {_CALLS[label]}", answer)
        except Exception as failure:  # ONNX Runtime's errors share no base class
            raise StageError(f"The exported {onnx.stem} fails on the {_CALLS[label]}: {failure}") from None
        expected = [tensors[f"{label}/output/{spec.name}"] for spec in signature.outputs]
        worst = max(map(_relative_l2, outputs, expected))
        if not worst <= TOLERANCES[dtype]:
            raise StageError(
                f"The exported {onnx.stem} differs from PyTorch by {worst:.3g} (relative L2) on the "
                f"{_CALLS[label]}; {dtype} allows {TOLERANCES[dtype]}. If the model needs more precision, "
                "try --dtype fp32. If it reads a size or a prompt's length in Python, no graph can follow."
            )
        return worst

    if "most" in labels:
        return {"relative_l2": {label: error(label) for label in ("least", "most")}}
    if "small" in labels:
        try:
            return {"relative_l2": {"small": error("small")}}
        except StageError:
            pass  # a trace may freeze sizes, which does no harm to a graph that serves only those
    return {"relative_l2": {"own": error("own")}}


def check_quantized(onnx: Path, layers: Mapping[str, str], dtype: str) -> dict[str, JsonValue]:
    """Check that the graph quantizes exactly these layers, with valid scales, and each as ModelOpt does."""
    model = load_graph(onnx)
    in_graph = quantized_nodes(model.graph)
    if not in_graph:
        raise StageError(f"Nothing in the exported {onnx.stem} is quantized.")
    if (layer := first_difference(in_graph, layers)) is not None:
        raise StageError(
            f"{onnx.stem}'s {layer} is {in_graph.get(layer, 'unquantized')} in the graph, "
            f"but {layers.get(layer, 'unquantized')} in the recipe."
        )
    _check_scales(model.graph)
    expected = load_file(onnx.with_name(EXPECTED))
    worst = 0.0
    for (tag, name, _), span in counted(f"Checking the layers of {onnx.stem}", spans_of(model.graph).items()):
        if tag == BLOCK or name not in layers:
            continue
        simulated = expected[f"{name}/output"]
        allowed = _SHARE_OF_QUANTIZATION_ERROR * _relative_l2(expected[f"{name}/unquantized"], simulated)
        layer_model = subgraph(model, span.inputs, [span.output])
        for value in (*layer_model.graph.inputs, *layer_model.graph.outputs):
            value.type = ir.TensorType(DTYPES[dtype])
        feeds = {value.name: expected[f"{name}/input/{i}"] for i, value in enumerate(span.inputs)}
        (output,) = open_session(layer_model, onnx.parent, optimize=False).run(None, feeds)
        if not (error := _relative_l2(output, simulated)) <= allowed + _FP32_NOISE:
            raise StageError(
                f"{onnx.stem}'s {name} differs from ModelOpt's quantized layer by {error:.3g} "
                f"(relative L2), where {allowed + _FP32_NOISE:.3g} is allowed."
            )
        worst = max(worst, error)
    return {"layers": len(layers), "worst_layer_relative_l2": worst}


def _check_scales(graph: ir.Graph) -> None:
    for node in (node for node in graph if node.op_type in QUANTIZING_OPS):
        blocks = producer(node, 1)  # NVFP4's block scales are themselves dequantized
        value = operand(blocks) if blocks else operand(node, 1)
        if value.const_value:
            scale = value.const_value.numpy().astype(np.float32)
            if not (np.isfinite(scale) & (scale > 0)).all():
                raise StageError(f"The scale {value.name} is not positive and finite.")


def _relative_l2(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative L2 error, which is infinite for a wrong shape or a value that is not finite."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return np.inf
    wide = expected.astype(np.float64)
    return float(np.sqrt(np.square(actual - wide).sum() / max(np.square(wide).sum(), 1e-30)))
