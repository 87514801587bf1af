"""A `trtcmp.Model` in the shape of a pipeline, so that nothing else need know the difference."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy as np
import torch

from trtcmp._core.pipelines.calls import Call, first_difference
from trtcmp._core.pipelines.components import PipelineComponent, intercepted
from trtcmp._core.pipelines.model import Model
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError

_CONTRACT = "sample(denoiser, generators, **options)"
_TRAINING_ONLY = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)


def as_pipeline(model: Any) -> Any:
    """A pipeline as it is, or the pipeline for a Model."""
    if not isinstance(model, Model):
        return model
    options = _checked_options(model)

    def call(self: _Sampler, *, generator: Any, output_type: str, **given: Any) -> tuple[np.ndarray]:
        if "batch_size" not in options:
            given.pop("batch_size", None)
        return (self.run(generator, given),)

    # trtcmp reads a pipeline's options from this signature.
    names = dict.fromkeys(("self", *options, "batch_size", "generator", "output_type"))
    keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, keyword, default=None) for name in names]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    title = f"The sampler {getattr(model.sample, '__name__', '')}".strip()  # as messages name it
    return type(title, (_Sampler,), {"__call__": call})(model)


class _Sampler:
    own_sampler = True

    def __init__(self, model: Model) -> None:
        self.denoiser, self._sample = model.denoiser, model.sample
        self.components = {"denoiser": model.denoiser}
        self._warned = False

    @property
    def device(self) -> torch.device:
        return next(self.denoiser.parameters()).device

    _execution_device = device

    def run(self, generators: Sequence[torch.Generator], options: dict[str, Any]) -> np.ndarray:
        gpus = [self.device] if self.device.type == "cuda" else []
        with self._watched(), torch.random.fork_rng(gpus):
            # Noise that is drawn with no generator must also be the same on both sides.
            for default in (torch.default_generator, *(torch.cuda.default_generators[g.index] for g in gpus)):
                default.manual_seed(generators[0].initial_seed())
            output = self._sample(self.denoiser, list(generators), **options)
        return self._frames(output, len(generators))

    @contextmanager
    def _watched(self) -> Iterator[None]:
        first: dict[str, Any] = {}

        def check(call: Call, proceed: Callable[[], Any]) -> Any:
            now = call.shapes() | call.frozen()
            first.update(first or now)
            if name := first_difference(first, now):
                raise InputError(
                    f"The denoiser's {name} is {first.get(name)} in one call and {now.get(name)} in "
                    "another, but one engine must serve both. Pass it as a tensor of one shape."
                )
            return proceed()

        with ExitStack() as stack:
            if not hasattr(self.denoiser, "dtype"):  # what an engine's outputs are cast to
                stack.enter_context(replaced(self.denoiser, "dtype", next(self.denoiser.parameters()).dtype))
            stack.enter_context(intercepted(cast(Pipeline, self), PipelineComponent("denoiser"), check))
            yield

    def _frames(self, output: Any, count: int) -> np.ndarray:
        is_tensor = isinstance(output, torch.Tensor)
        fits = is_tensor and output.ndim in (4, 5) and len(output) == count and output.shape[-3] in (1, 3)
        if not fits or not output.is_floating_point():
            found = f"{output.dtype} of shape {tuple(output.shape)}" if is_tensor else type(output).__name__
            raise InputError(
                f"{type(self).__name__} returned {found}, but must return floats as [{count}, C, H, W] or "
                f"[{count}, F, C, H, W], where C is 1 or 3."
            )
        frames = output.float().movedim(-3, -1).cpu().numpy()
        if not self._warned and (frames.min() < -0.01 or frames.max() > 1.01):
            self._warned = True
            warn(
                f"{type(self).__name__} returned values from {frames.min():.3g} to {frames.max():.3g}. "
                "They are clipped to 0 and 1, which hides errors outside that range."
            )
        return frames


def _checked_options(model: Model) -> list[str]:
    """The names of the sampler's parameters after its first two."""
    if not isinstance(model.denoiser, torch.nn.Module) or next(model.denoiser.parameters(), None) is None:
        raise InputError(
            f"A Model's denoiser is a {type(model.denoiser).__name__}, not a torch module with weights."
        )
    for name, module in model.denoiser.named_modules():
        if module.training and isinstance(module, _TRAINING_ONLY):
            raise InputError(f"The denoiser's {name} is in training mode. Call .eval() on the denoiser.")
    try:
        signature = inspect.signature(model.sample)
        taken = signature.bind_partial(None, None).arguments
    except (TypeError, ValueError):
        raise InputError(f"A Model's sample must be a function like {_CONTRACT}.") from None
    return [
        name
        for name, parameter in signature.parameters.items()
        if name not in taken and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
