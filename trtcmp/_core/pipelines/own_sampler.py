"""Wrapping a `trtcmp.Model` as a pipeline, so that the rest of trtcmp can treat both alike."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy as np
import torch

from trtcmp._core.pipelines.calls import Call, first_difference
from trtcmp._core.pipelines.components import PipelineComponent, intercepted
from trtcmp._core.pipelines.model import Model
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError

# The layers that compute something else in training mode.
_MODE_DEPENDENT = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)
# A decoder overshoots 0 and 1 a little, and that is clipped, as diffusers does. More means another range.
_MOST_OVERSHOOT = 0.5
_MOST_MEAN_OVERSHOOT = 0.01


def as_pipeline(model: object) -> Any:
    """Wrap a Model as a pipeline. Anything else, such as a pipeline, is returned as it is."""
    if not isinstance(model, Model):
        return model
    _check_denoiser(model.denoiser)
    options = _option_names(model.sample)

    def call(
        self: _ModelPipeline, *, generator: Sequence[torch.Generator], output_type: str, **arguments: object
    ) -> tuple[np.ndarray]:
        if "batch_size" not in options:
            arguments.pop("batch_size", None)
        return (self.run(generator, arguments),)

    # trtcmp reads a pipeline's options from its signature and names it by its class in messages,
    # so each Model gets a class of its own.
    names = dict.fromkeys(("self", *options, "batch_size", "generator", "output_type"))
    keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, keyword, default=None) for name in names]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    class_name = f"The sampler {getattr(model.sample, '__name__', '')}".strip()
    return type(class_name, (_ModelPipeline,), {"__call__": call})(model)


def _check_denoiser(denoiser: object) -> None:
    """Refuse a denoiser that is not a module with weights, or that is in training mode."""
    if not isinstance(denoiser, torch.nn.Module) or next(denoiser.parameters(), None) is None:
        raise InputError(
            f"A Model's denoiser is a {type(denoiser).__name__}, not a torch module with weights."
        )
    for name, module in denoiser.named_modules():
        if module.training and isinstance(module, _MODE_DEPENDENT):
            raise InputError(f"The denoiser's {name} is in training mode. Call .eval() on the denoiser.")


def _option_names(sample: Callable[..., torch.Tensor]) -> list[str]:
    """Return the names of the function's parameters that follow the denoiser and the generators."""
    try:
        signature = inspect.signature(sample)
        leading = signature.bind_partial(None, None).arguments
    except (TypeError, ValueError):
        raise InputError(
            "A Model's sample must be a function like sample(denoiser, generators, **options)."
        ) from None
    return [
        name
        for name, parameter in signature.parameters.items()
        if name not in leading and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


class _ModelPipeline:
    """All of a Model's pipeline but its `__call__`, which `as_pipeline` adds in a subclass."""

    own_sampler = True

    def __init__(self, model: Model) -> None:
        self.denoiser, self._sample = model.denoiser, model.sample
        self.components = {"denoiser": model.denoiser}

    @property
    def device(self) -> torch.device:
        return next(self.denoiser.parameters()).device

    _execution_device = device

    def run(self, generators: Sequence[torch.Generator], options: Mapping[str, object]) -> np.ndarray:
        """Call the user's function, and return its outputs with the channels last."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with self._checked_calls(), torch.random.fork_rng(gpus):
            # Seed torch's default generators too, so that every variant gets the same unseeded noise.
            for default in (torch.default_generator, *(torch.cuda.default_generators[g.index] for g in gpus)):
                default.manual_seed(generators[0].initial_seed())
            output = self._sample(self.denoiser, list(generators), **options)
        return self._frames(output, len(generators))

    @contextmanager
    def _checked_calls(self) -> Iterator[None]:
        """Refuse a call of the denoiser whose shapes or constants differ from those of the first."""
        expected: dict[str, object] = {}

        def check(call: Call, proceed: Callable[[], object]) -> object:
            actual = {**call.shapes(), **call.frozen()}
            expected.update(expected or actual)
            if name := first_difference(expected, actual):
                raise InputError(
                    f"The denoiser's {name} is {expected.get(name)} in one call and {actual.get(name)} in "
                    "another, but one engine must serve both. Pass it as a tensor of one shape."
                )
            return proceed()

        with ExitStack() as stack:
            if not hasattr(self.denoiser, "dtype"):  # an engine's outputs are cast to this
                stack.enter_context(replaced(self.denoiser, "dtype", next(self.denoiser.parameters()).dtype))
            stack.enter_context(intercepted(cast(Pipeline, self), PipelineComponent("denoiser"), check))
            yield

    def _frames(self, output: torch.Tensor, count: int) -> np.ndarray:
        """Check that the user's function returned `count` images or videos, and move their channels last."""
        is_tensor = isinstance(output, torch.Tensor)
        shaped = is_tensor and output.ndim in (4, 5) and len(output) == count and output.shape[-3] in (1, 3)
        if not shaped or not output.is_floating_point():
            actual = f"{output.dtype} of shape {tuple(output.shape)}" if is_tensor else type(output).__name__
            raise InputError(
                f"{type(self).__name__} returned {actual}, but must return floats as [{count}, C, H, W] or "
                f"[{count}, F, C, H, W], where C is 1 or 3."
            )
        frames = output.float().movedim(-3, -1).cpu().numpy()
        finite = frames[np.isfinite(frames)]  # NaN and infinity are reported as the engine's failure
        overshoot = np.abs(finite - finite.clip(0, 1))
        if finite.size and (overshoot.max() > _MOST_OVERSHOOT or overshoot.mean() > _MOST_MEAN_OVERSHOOT):
            raise InputError(
                f"{type(self).__name__} returned values from {finite.min():.3g} to {finite.max():.3g}, but "
                "must return them in the range 0 to 1. For images from -1 to 1, return "
                "(x / 2 + 0.5).clamp(0, 1). If they only overshoot, return x.clamp(0, 1)."
            )
        return frames
