"""Offloading: keeping a pipeline's PyTorch components on the host, and moving each to the GPU when it runs.

diffusers' offloading evicts a component only from the next component's `forward`. That does not work here:
an engine replaces that method, a probe stops before it, and a CUDA graph's replay skips it. Nor can it run
a component that is larger than the GPU.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import send_to_device

from trtcmp._bundle.manifest import MAIN_DENOISERS
from trtcmp._config.sampling import Sample, Sampling, batches
from trtcmp._core.device import cuda
from trtcmp._core.device.memory import is_weightless, weight_bytes
from trtcmp._core.pipelines.components import DENOISERS
from trtcmp._core.pipelines.embeddings import EmbeddingCache, is_text_encoder, text_encoders
from trtcmp._core.pipelines.generation import generate
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.probing import LAYER_TYPES, Stop
from trtcmp._core.pipelines.protocol import Pipeline, modules_of
from trtcmp._util.errors import InputError

_ENCODINGS_BYTES = 2 << 30  # the host memory that `encoded_first` may fill
_LEAST_SPARE_SHARE = 0.25  # `spare_bytes` always offers this much of the free GPU memory

_WeightedLayer = torch.nn.Linear | torch.nn.modules.conv._ConvNd


def place(pipeline: Pipeline, device: torch.device, working_bytes: int, *, offload: bool) -> None:
    """Move the pipeline to `device`, or set it up for offloading."""
    if not offload:
        pipeline.to(device)
    elif not cuda.on_gpu(device):
        raise InputError(
            "--offload would have no effect: the pipeline is not running on a GPU. Leave it out."
        )
    elif pipeline.model_cpu_offload_seq is None:
        raise InputError(f"--offload: diffusers cannot offload a {type(pipeline).__name__}. Leave it out.")
    else:
        enable_offload(pipeline, working_bytes)


def enable_offload(pipeline: Pipeline, working_bytes: int) -> None:
    """Make each component move to the GPU when it is called, leaving `working_bytes` free there."""
    if _offloader_of(pipeline):
        return
    offloader = pipeline._trtcmp_offloader = _Offloader(working_bytes)
    for name, module in modules_of(pipeline).items():
        if name in pipeline._exclude_from_cpu_offload:
            module.to(cuda.device())
            continue
        if is_weightless(module):  # an engine runs in its place, and needs the others out of the way too
            module.to(cuda.device())
            module.register_forward_pre_hook(lambda *_, name=name: offloader.make_room_for(name))
        elif any(cuda.on_gpu(weight.device) for weight in module.parameters()):
            offloader.track(name, module)
        add_hook_to_module(module, _OffloadHook(offloader, name))

    def evict_all_but_denoisers(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        offloader.evict(stays=lambda name: name in DENOISERS)
        return original(*args, **kwargs)

    # A pipeline calls the first just before its denoising loop, so that no eviction is timed or captured
    # with the steps, and the second when it has finished.
    for method in ("progress_bar", "maybe_free_model_hooks"):
        setattr(pipeline, method, partial(evict_all_but_denoisers, getattr(pipeline, method)))


class _Offloader:
    """Keeps track of which of a pipeline's components are on the GPU, and moves them there and back."""

    def __init__(self, working_bytes: int) -> None:
        self.working_bytes = working_bytes
        self.encoding_only = False  # whether to stop the pipeline instead of evicting the text encoders
        self._resident: dict[str, ExitStack] = {}  # closing a stack evicts its component

    def evict(self, stays: Callable[[str], bool] = lambda name: False) -> None:
        """Move the components back to the host, except those whose names `stays` accepts."""
        if self.encoding_only and not stays("text_encoder"):
            raise Stop
        for name in [name for name in self._resident if not stays(name)]:
            self._resident.pop(name).close()

    def make_room_for(self, name: str) -> None:
        self.evict(stays=partial(_run_together, name))

    def track(self, name: str, module: torch.nn.Module) -> ExitStack:
        """Record that the module is on the GPU, and return the stack that evicts it."""
        self._resident[name] = ExitStack()
        self._resident[name].callback(module.to, "cpu")
        return self._resident[name]

    def load(self, name: str, module: torch.nn.Module) -> None:
        """Move the module to the GPU. The weights that do not fit stay on the host and are streamed."""
        self.make_room_for(name)
        if name in self._resident or is_weightless(module):
            return
        cuda.release()
        layers = _layers_to_stream(module, weight_bytes(module) + self.working_bytes - cuda.free_bytes())
        stack, on_host = self.track(name, module), {id(layer.weight) for layer in layers}
        try:
            for layer in layers:
                stack.enter_context(_streamed(layer))
            module._apply(lambda tensor: tensor if id(tensor) in on_host else tensor.to(cuda.device()))
        except BaseException:  # or the next call would take a half-moved module for a resident one
            self._resident.pop(name).close()
            raise


class _OffloadHook(ModelHook):
    """Loads a component before it runs.

    It is one of accelerate's hooks because diffusers reads a component's device from those, and calls them
    for a VAE's `encode` and `decode` too.
    """

    def __init__(self, offloader: _Offloader, name: str) -> None:
        self.offloader, self._name, self.execution_device = offloader, name, cuda.device()

    def pre_forward(self, module: torch.nn.Module, *args: object, **kwargs: object) -> object:
        self.offloader.load(self._name, module)
        return send_to_device((args, kwargs), self.execution_device)


def _offloader_of(pipeline: Pipeline) -> _Offloader | None:
    return getattr(pipeline, "_trtcmp_offloader", None)


def _run_together(name: str, other: str) -> bool:
    """Return whether two components alternate so often that both should stay on the GPU.

    Text encoders alternate with each prompt, and a denoiser and its ControlNet with each step.
    """
    if "vae" in (name, other) or {name, other} <= set(MAIN_DENOISERS):
        return name == other
    return is_text_encoder(name) == is_text_encoder(other)


def _layers_to_stream(module: torch.nn.Module, excess_bytes: int) -> list[_WeightedLayer]:
    """Pick layers from the module's end until their weights add up to `excess_bytes`, or none is left.

    A streamed weight is on the GPU only during its layer's `forward`, so nothing else may read it. That
    rules out shared weights, and subclasses of the plain layer types.
    """
    uses = Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))
    uses.update(list(uses)[:1])  # the first weight is also read to tell the module's device
    layers: list[_WeightedLayer] = []
    for layer in reversed([layer for layer in module.modules() if isinstance(layer, LAYER_TYPES)]):
        if excess_bytes > 0 and type(layer) in LAYER_TYPES and uses[id(layer.weight)] == 1:
            layers.append(layer)
            excess_bytes -= layer.weight.nbytes
    return layers


@contextmanager
def _streamed(layer: _WeightedLayer) -> Iterator[None]:
    """Keep the layer's weight on the host, and copy it to the GPU for each call."""
    weight, on_host = layer.weight, []

    def upload(*_: object) -> None:
        on_host.append(weight.data)
        weight.data = weight.data.to(cuda.device())

    def drop(*_: object) -> None:
        if on_host:
            weight.data = on_host.pop()

    with (
        layer.register_forward_pre_hook(upload, prepend=True),
        layer.register_forward_hook(drop, always_call=True),
    ):
        yield


@contextmanager
def kept_on_host(pipeline: Pipeline, module: torch.nn.Module) -> Iterator[None]:
    """Stop offloading from moving the module, since tracing puts other tensors in place of its weights."""
    with ExitStack() as stack:
        if offloader := _offloader_of(pipeline):
            offloader.evict()
            stack.enter_context(replaced(module, "_hf_hook", None))
        yield


def spare_bytes(module: torch.nn.Module) -> int | None:
    """Return the GPU memory that a caller may fill while `module` runs, or None if it runs on the host."""
    hook = getattr(module, "_hf_hook", None)
    if isinstance(hook, _OffloadHook):
        hook.pre_forward(module)
    if not cuda.on_gpu(next(module.parameters()).device):
        return None
    cuda.release()
    free = cuda.free_bytes()
    # The working memory counts twice, since a hook that watches a layer copies its input and weight to FP32.
    needed = 2 * hook.offloader.working_bytes if isinstance(hook, _OffloadHook) else free
    return max(free - needed, int(free * _LEAST_SPARE_SHARE))


@contextmanager
def encoded_first(
    pipeline: Pipeline, sampling: Sampling, samples: Sequence[Sample], built: Collection[str]
) -> Iterator[None]:
    """Encode all the samples' prompts now, and answer the text encoders' calls in the block from that cache.

    This saves moving the encoders to the GPU for every batch. A call that is not in the cache goes to its
    encoder. Nothing is cached without offloading, or if an encoder is among the `built` components.
    """
    offloader = _offloader_of(pipeline)
    encoders = text_encoders(pipeline) if offloader else {}
    if offloader is None or not encoders or encoders.keys() & set(built):
        yield
        return
    cache = EmbeddingCache(math.inf, on_host=True)
    with cache.answering(pipeline):
        with replaced(offloader, "encoding_only", True):
            for batch in batches(samples, sampling.batch_size):
                if cache.bytes >= _ENCODINGS_BYTES:
                    break
                with suppress(Stop):
                    generate(pipeline, sampling, batch)
        cache.read_only = True
        offloader.evict()
        cuda.release()
        yield
