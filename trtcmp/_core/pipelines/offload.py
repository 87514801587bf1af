"""Keeping a pipeline's PyTorch components on the host, but for those whose turn it is.

diffusers' own offloading evicts a component only from the next one's `forward`. An engine replaces that, a
probe stops short of it, and a replay skips it. Nor can it run a component that is larger than the GPU.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import send_to_device
from torch.utils._pytree import tree_leaves

from trtcmp._bundle.manifest import MAIN_DENOISERS
from trtcmp._config.sampling import Sample, Sampling, batches
from trtcmp._core.device import cuda
from trtcmp._core.device.memory import is_weightless, weight_bytes
from trtcmp._core.pipelines.calls import Call, join_result, split_result
from trtcmp._core.pipelines.components import DENOISERS
from trtcmp._core.pipelines.generation import generate
from trtcmp._core.pipelines.patching import replaced, wrapped
from trtcmp._core.pipelines.probing import LAYER_TYPES, Stop
from trtcmp._core.pipelines.protocol import Pipeline, modules_of
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest

_ENCODINGS_BYTES = 2 << 30  # of the host's memory
_LEAST_SPARE_SHARE = 0.25


def place(pipeline: Pipeline, device: torch.device, working_bytes: int, *, offload: bool) -> None:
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
    """From now on a component comes to the GPU when it is called, and leaves `working_bytes` free there."""
    if _turns_of(pipeline):
        return
    turns = pipeline._trtcmp_turns = _OffloadHooks(working_bytes)
    for name, module in modules_of(pipeline).items():
        if name in pipeline._exclude_from_cpu_offload:
            module.to(cuda.device())
            continue
        if is_weightless(module):
            module.to(cuda.device())
            module.register_forward_pre_hook(lambda *_, name=name: turns.make_way(name))
        elif any(cuda.on_gpu(weight.device) for weight in module.parameters()):
            turns.hold(name, module)
        add_hook_to_module(module, _Hook(turns, name))

    def between_turns(original: Any, *args: Any, **kwargs: Any) -> Any:
        turns.evict(lambda name: name in DENOISERS)
        return original(*args, **kwargs)

    # A loop makes its bar before it starts, so no eviction is timed or captured with the steps.
    for method in ("progress_bar", "maybe_free_model_hooks"):
        setattr(pipeline, method, partial(between_turns, getattr(pipeline, method)))


def _encodes(name: str) -> bool:
    return name.startswith("text_encoder")


def _share_a_turn(one: str, other: str) -> bool:
    """Text encoders alternate with each prompt, and a denoiser and its ControlNet with each step."""
    if "vae" in (one, other) or {one, other} <= set(MAIN_DENOISERS):
        return one == other
    return _encodes(one) == _encodes(other)


class _OffloadHooks:
    def __init__(self, working_bytes: int) -> None:
        self.working_bytes = working_bytes
        self.encoding_only = False  # whether a run is to stop when the text encoders' turn ends
        self._resident: dict[str, ExitStack] = {}  # closing one evicts its component

    def evict(self, stays: Callable[[str], bool] = lambda name: False) -> None:
        if self.encoding_only and not stays("text_encoder"):
            raise Stop
        for name in [name for name in self._resident if not stays(name)]:
            self._resident.pop(name).close()

    def make_way(self, name: str) -> None:
        self.evict(partial(_share_a_turn, name))

    def hold(self, name: str, module: Any) -> ExitStack:
        self._resident[name] = ExitStack()
        self._resident[name].callback(module.to, "cpu")
        return self._resident[name]

    def enter(self, name: str, module: Any) -> None:
        self.make_way(name)
        if name in self._resident or is_weightless(module):
            return
        cuda.release()
        layers = _last_layers(module, weight_bytes(module) + self.working_bytes - cuda.free_bytes())
        stack, on_host = self.hold(name, module), {id(layer.weight) for layer in layers}
        try:
            for layer in layers:
                stack.enter_context(_streamed(layer))
            module._apply(lambda tensor: tensor if id(tensor) in on_host else tensor.to(cuda.device()))
        except BaseException:  # or the next call would find half of it there
            self._resident.pop(name).close()
            raise


class _Hook(ModelHook):
    """diffusers reads a component's device from this, and calls it for a VAE's `encode` and `decode`."""

    def __init__(self, turns: _OffloadHooks, name: str) -> None:
        self.turns, self._name, self.execution_device = turns, name, cuda.device()

    def pre_forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        self.turns.enter(self._name, module)
        return send_to_device((args, kwargs), self.execution_device)


def _turns_of(pipeline: Pipeline) -> _OffloadHooks | None:
    return getattr(pipeline, "_trtcmp_turns", None)


def _last_layers(module: Any, excess_bytes: int) -> list[Any]:
    """Enough of them to hold that much, if there are. Only their own `forward` may read their weights."""
    uses = Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))
    uses.update(list(uses)[:1])  # the first one tells the module's device
    layers = []
    for layer in reversed(list(module.modules())):
        if excess_bytes > 0 and type(layer) in LAYER_TYPES and uses[id(layer.weight)] == 1:
            layers.append(layer)
            excess_bytes -= layer.weight.nbytes
    return layers


@contextmanager
def _streamed(layer: Any) -> Iterator[None]:
    """The layer's weight stays on the host, and is copied to the GPU for each call."""
    weight, on_host = layer.weight, []

    def upload(*_: Any) -> None:
        on_host.append(weight.data)
        weight.data = weight.data.to(cuda.device())

    def drop(*_: Any) -> None:
        if on_host:
            weight.data = on_host.pop()

    with (
        layer.register_forward_pre_hook(upload, prepend=True),
        layer.register_forward_hook(drop, always_call=True),
    ):
        yield


@contextmanager
def kept_on_host(pipeline: Pipeline, module: Any) -> Iterator[None]:
    """For tracing, which puts tensors of its own in place of an offloaded module's weights."""
    with ExitStack() as stack:
        if turns := _turns_of(pipeline):
            turns.evict()
            stack.enter_context(replaced(module, "_hf_hook", None))
        yield


def spare_bytes(module: Any) -> int | None:
    """The GPU memory that may be filled while `module` is being called. None if it runs on the host."""
    hook = getattr(module, "_hf_hook", None)
    if isinstance(hook, _Hook):
        hook.pre_forward(module)
    if not cuda.on_gpu(next(module.parameters()).device):
        return None
    cuda.release()
    free = cuda.free_bytes()
    # Twice, since whoever watches a layer makes FP32 copies of its input and its weight.
    needed = 2 * hook.turns.working_bytes if isinstance(hook, _Hook) else free
    return max(free - needed, int(free * _LEAST_SPARE_SHARE))


@contextmanager
def encoded_first(
    pipeline: Pipeline, sampling: Sampling, samples: Sequence[Sample], built: Collection[str]
) -> Iterator[None]:
    """Under offloading, encode the samples' prompts now, and answer the encoders' calls from that.

    Any other call goes to the encoder. So do all, if one is among the components that are `built`.
    """
    turns = _turns_of(pipeline)
    encoders = {name: one for name, one in modules_of(pipeline).items() if _encodes(name)} if turns else {}
    if turns is None or not encoders or encoders.keys() & set(built):
        yield
        return
    known: dict[str, tuple[dict[str, torch.Tensor], Any]] = {}
    room = _ENCODINGS_BYTES

    def answer(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal room
        key = _call_key(name, {"args": args, **kwargs})
        if key in known:
            tensors, nesting = known[key]
            return join_result({field: t.to(cuda.device()) for field, t in tensors.items()}, nesting)
        result = original(*args, **kwargs)
        if key and turns.encoding_only:
            tensors, nesting = split_result(result)
            known[key] = {field: t.cpu() for field, t in tensors.items()}, nesting
            room -= sum(t.nbytes for t in tensors.values())
        return result

    with ExitStack() as stack:
        for name, module in encoders.items():
            stack.enter_context(wrapped(module, "forward", partial(answer, name)))
        with replaced(turns, "encoding_only", True):
            for batch in batches(samples, sampling.batch_size):
                if room <= 0:
                    break
                with suppress(Stop):
                    generate(pipeline, sampling, batch)
        turns.evict()
        cuda.release()
        yield


def _call_key(name: str, arguments: dict[str, Any]) -> str | None:
    """None for a call with more than tokens and plain values, as when a language model writes a prompt."""
    call = Call.of(arguments)
    plain = all(isinstance(leaf, int | float | str | None) for leaf in tree_leaves(call.constants))
    if not plain or any(tensor.is_floating_point() for tensor in call.tensors.values()):
        return None
    return digest(name, call.frozen(), {field: tensor.tolist() for field, tensor in call.tensors.items()})
