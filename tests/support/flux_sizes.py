"""A miniature FLUX that takes as much of the stand-in GPU's memory as FLUX.1-dev would at 1024 px.

    with flux_on_a_gpu(24) as gpu:
        bundle = build_flux(folder, out, offload=True)
    assert gpu.peak_bytes < 24 << 30

Whatever runs out of memory here would on a real GPU, but a real one also loses some to gaps and workspaces.
"""

import weakref
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import diffusers
import torch
import transformers
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness import building
from miniatures import image_transformers
from tests.support.fake_cuda import count_as
from tests.support.fake_graph import on_device, plain_torch
from tests.support.fake_tensorrt import FakePlan, fake_tensorrt
from trtcmp._core.device import memory
from trtcmp._core.quantization import corrections, moments
from trtcmp._core.quantization.moments import CHANNEL_GROUP
from trtcmp._runtime import tensorrt_engine
from trtcmp._runtime.backends import open_engine

GIB = 1 << 30
CONTEXT_BYTES = GIB // 2  # assumed, for CUDA itself
QUANTIZED_SHARE = 0.52  # of the 16-bit plan, as for SDXL
SIDE = 1024


def miniature():
    """With enough blocks that no layer or embedding is much of the whole."""
    pipeline = image_transformers.flux()
    config = pipeline.transformer.config
    pipeline.transformer = type(pipeline.transformer).from_config(config, num_layers=2, num_single_layers=2)
    pipeline.transformer.eval()
    config = pipeline.text_encoder_2.config
    config.num_layers = 16
    pipeline.text_encoder_2 = transformers.T5EncoderModel(config).eval()
    return pipeline


def build_flux(model, out, **options):
    defaults = {"precision": "fp8", "num_inference_steps": 2, "pipeline_args": {"max_sequence_length": 16}}
    return building.build(model, out, **image_transformers.SIZE | defaults | options)


class _LiveBytes(TorchDispatchMode):
    """The most that the results of operations hold at once."""

    now = peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        input_storages = {
            id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)
        }
        for tensor in tree_leaves(result):
            if (
                isinstance(tensor, torch.Tensor)
                and id(storage := tensor.untyped_storage()) not in input_storages
            ):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


@cache
def sizes():
    """Bytes of each component's weights and activations, and of all covariances, on the meta device."""

    def fused_attention(query, key, value, *args, **kwargs):
        return torch.empty_like(query)

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    with torch.device("meta"), torch.no_grad():
        clip = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
        t5 = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24}
        modules = {
            "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip)),
            "text_encoder_2": transformers.T5EncoderModel(
                transformers.T5Config(feed_forward_proj="gated-gelu", **t5)
            ),
            "transformer": diffusers.FluxTransformer2DModel(guidance_embeds=True),
            "vae": diffusers.AutoencoderKL(
                down_block_types=["DownEncoderBlock2D"] * 4,
                up_block_types=["UpDecoderBlock2D"] * 4,
                block_out_channels=[128, 256, 512, 512],
                layers_per_block=2,
                latent_channels=16,
            ),
        }
        tokens = (SIDE // 16) ** 2
        calls = {
            "text_encoder": lambda clip: clip(zeros(1, 77).long()),
            "text_encoder_2": lambda t5: t5(zeros(1, 512).long()),
            "transformer": lambda flux: flux(
                *(zeros(1, tokens, 64), zeros(1, 512, 4096), zeros(1, 768), zeros(1)),
                *(zeros(tokens, 3), zeros(512, 3), zeros(1)),
            ),
            "vae": lambda vae: vae.decode(zeros(1, 16, SIDE // 8, SIDE // 8)),
        }
        activations = {}
        for name, module in modules.items():
            module.bfloat16().eval()
            with mock.patch.object(functional, "scaled_dot_product_attention", fused_attention):
                with _LiveBytes() as live:
                    calls[name](module)
                activations[name] = live.peak
    widths = [one.in_features for one in modules["transformer"].modules() if type(one) is torch.nn.Linear]
    weights = {name: sum(weight.nbytes for weight in one.parameters()) for name, one in modules.items()}
    return weights, activations, sum(4 * width * min(width, CHANNEL_GROUP) for width in widths)


class _Held:
    pass


@contextmanager
def flux_on_a_gpu(memory_gib):
    """Every pipeline that is loaded in the block, and every plan of a bundle, has FLUX's sizes.

    `gpu.calls` lists the PyTorch components that computed there, and `gpu.covariance_budgets` what
    each pass of the corrections could take.
    """
    weights, activations, covariance_bytes = sizes()
    load, gather = diffusers.DiffusionPipeline.from_pretrained, corrections.gather_moments

    def enlarged(*args, **kwargs):
        pipeline = load(*args, **kwargs)
        for name, size in weights.items():
            module = getattr(pipeline, name)
            times = size // sum(weight.nbytes for weight in module.parameters())
            for weight in module.parameters():
                weight.data = weight.data.clone()  # a file's tensors may share their storage
                count_as(weight, times)
            # The last layer, since an answer that was remembered passes the component's own hooks too.
            last = [one for one in module.modules() if isinstance(one, torch.nn.Linear | torch.nn.Conv2d)][-1]
            last = module.decoder.conv_out if name == "vae" else last
            last.register_forward_hook(lambda _, __, output, name=name: computed(name, output))
        return pipeline

    def computed(name, output):
        if not torch.jit.is_tracing() and on_device(output):
            gpu.calls.append(name)
            gpu.reserve(_Held(), activations[name])

    def gather_at_full_size(root, *args):
        gpu.covariance_budgets.append(budget := moments.spare_bytes(root))
        held = _Held()
        with mock.patch.object(moments, "spare_bytes", lambda root: budget):
            gpu.reserve(held, min(budget, covariance_bytes))
            yield from gather(root, *args)

    def register(bundle):
        for variant in bundle.manifest.variants.values():
            component = variant.components["transformer"]
            for plan in component.plans:
                if (blob := (bundle.root / plan.path).read_bytes()) not in gpu.tensorrt.plans:
                    with plain_torch():
                        function = open_engine(bundle, component, "onnxruntime").run
                    share = QUANTIZED_SHARE if component.precision else 1
                    gpu.tensorrt.plans[blob] = FakePlan(
                        *(function, component.signature, plan.weight_streaming),
                        cost_ms=100 * share,
                        weights_bytes=int(weights["transformer"] * share),
                        scratch_bytes=activations["transformer"],
                    )

    def plan_bytes(bundle, path):
        register(bundle)
        return gpu.tensorrt.plans[(bundle.root / path).read_bytes()].weights_bytes

    def zeros_without_data(shape, dtype):
        """Scratch is never read, so it need not take the host's memory."""
        if shape[0] < 1 << 20:
            return allocate(shape, dtype)
        with plain_torch():
            block = allocate((4096,), dtype)
        count_as(block, shape[0] // block.numel() + 1)
        gpu.reserve(block.untyped_storage(), shape[0])
        block.untyped_storage().on_fake_gpu = True
        return block

    allocate = tensorrt_engine._allocate
    per_pixel = memory._WORKING_BYTES_PER_PIXEL * (SIDE // image_transformers.SIZE["height"]) ** 2
    with ExitStack() as stack:
        gpu = stack.enter_context(fake_tensorrt({}, memory_bytes=int(memory_gib * GIB)))
        gpu.calls, gpu.covariance_budgets = [], []
        gpu.reserve(gpu, CONTEXT_BYTES)
        for owner, name, value in (
            (diffusers.DiffusionPipeline, "from_pretrained", enlarged),
            (corrections, "gather_moments", gather_at_full_size),
            (tensorrt_engine, "_allocate", zeros_without_data),
            (memory, "plan_bytes", plan_bytes),
            (memory, "_WORKING_BYTES_PER_PIXEL", per_pixel),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield gpu
