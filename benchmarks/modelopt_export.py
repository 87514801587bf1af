"""A denoiser as ModelOpt exports it: its diffusers preset, NVIDIA's skip list, and torch.onnx.export."""

import copy
import tempfile
from importlib import resources
from pathlib import Path

import diffusers
import modelopt.torch.quantization as mtq
import onnx_ir as ir
import torch
from modelopt.recipe import load_config
from torch.nn import functional

from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.calls import golden_calls
from trtcmp._core.exporter.workarounds import rms_norm
from trtcmp._core.graph.editing import retype
from trtcmp._core.graph.files import save_graph
from trtcmp._core.graph.layers import ATTENTION, COMPUTE_OPS, LAYER
from trtcmp._core.pipelines.calls import Call
from trtcmp._core.pipelines.patching import replaced

_TRACED_LATENT = 8  # 16-bit convolutions are slow on a CPU, so a UNet is traced small, with free axes


def export(model, bundle, variant, onnx):
    """Quantize the layers that one of the bundle's variants does, which for the reference is none."""
    bundle, onnx = open_bundle(bundle), Path(onnx)
    part, stock = next(iter(bundle.manifest.variants[variant].components.items()))
    signature, dtype = stock.signature, getattr(torch, stock.dtype)
    module = diffusers.AutoModel.from_pretrained(model, subfolder=part, torch_dtype=dtype)
    golden_inputs = golden_calls(bundle, part)[0].inputs
    inputs = {spec.name: golden_inputs[spec.name].to(getattr(torch, spec.dtype)) for spec in signature.inputs}
    free_axes = {}
    if "sample" in inputs:
        inputs["sample"] = inputs["sample"][..., :_TRACED_LATENT, :_TRACED_LATENT]
        free_axes["sample"] = {2: "height", 3: "width"}

    class Denoiser(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, *tensors):
            call = Call(dict(zip(inputs, tensors, strict=True)), signature.constants, signature.scalars)
            return self.module(**call.arguments())[0]

    denoiser = Denoiser().eval()
    if stock.precision:
        preset = resources.files("modelopt_recipes") / f"configs/ptq/presets/diffusers/{stock.precision}.yaml"
        with torch.no_grad():
            mtq.quantize(
                module, copy.deepcopy(dict(load_config(preset))), lambda _: denoiser(*inputs.values())
            )
        kept = {f"{layer}.{role}_quantizer" for layer in stock.quantized for role in ("input", "weight")}
        mtq.disable_quantizer(module, lambda name: name not in kept)
        for submodule in module.modules():
            if isinstance(submodule, mtq.nn.TensorQuantizer):
                submodule.trt_high_precision_dtype = {torch.float16: "Half", torch.bfloat16: "BFloat16"}[
                    dtype
                ]
    with tempfile.TemporaryDirectory(dir=onnx.parent) as scratch, torch.no_grad():
        traced = Path(scratch) / onnx.name
        with replaced(functional, "rms_norm", rms_norm):  # which the exporter lacks
            torch.onnx.export(
                denoiser,
                tuple(inputs.values()),
                str(traced),
                dynamo=False,
                opset_version=20,
                input_names=list(inputs),
                dynamic_axes=free_axes,
            )
        exported = ir.load(traced)
        for node in exported.graph:  # a large model's constants are in files too, which are about to go
            if (held := node.attributes.get("value")) and isinstance(held.value, ir.ExternalTensor):
                node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(held.value.numpy().copy()))
        retype(exported.graph, (ir.DataType.DOUBLE,), ir.DataType.FLOAT)  # TensorRT has no FP64
        for value in (value for node in exported.graph for value in node.outputs):
            value.shape = None
        shapes = {spec.name: spec.shape for spec in signature.inputs}
        for value in exported.graph.inputs:
            value.shape = ir.Shape(shapes[value.name])
        _tag_products(exported.graph, bundle.manifest.recorded[part].layers)
        save_graph(exported, onnx)


def _tag_products(graph, layers):
    """Say which module each product belongs to, from the node's name, so that its time can be estimated."""
    for node in graph:
        if node.op_type in COMPUTE_OPS and (module := module_of(node.name, layers)):
            if layers[module].kind != "attention":
                node.metadata_props[LAYER] = module
            elif node.name.endswith("MatMul_1"):
                node.metadata_props[ATTENTION] = module


def module_of(node_name, layers):
    """A node is named like /module/down_blocks.0/resnets.1/conv1/Conv."""
    path = ".".join(node_name.split("/")[2:-1])
    return path if path in layers else None
