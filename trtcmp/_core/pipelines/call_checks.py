"""Refusing the arguments of a pipeline's call that diffusers would accept and then ignore."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, nullcontext, suppress

from trtcmp._config.options import MAX_PROMPT_CHARACTERS, flag
from trtcmp._config.sampling import Sampling
from trtcmp._core.pipelines.calls import with_defaults
from trtcmp._core.pipelines.family import Arguments, family_of, has_own_sampler
from trtcmp._core.pipelines.patching import wrapped
from trtcmp._core.pipelines.protocol import Pipeline, parameters
from trtcmp._util.errors import InputError

_PROMPTS = ("prompt", "prompt_2", "prompt_3")
_NEGATIVE_PROMPTS = tuple(f"negative_{name}" for name in _PROMPTS)
# The arguments that are read only under classifier-free guidance.
_NEEDING_GUIDANCE = (*_NEGATIVE_PROMPTS, "guidance_rescale")


@contextmanager
def checked_call(
    pipeline: Pipeline, arguments: Arguments, defaults: Arguments | None = None
) -> Iterator[Arguments]:
    """Wrap one call of the pipeline, and yield its arguments as its family adapts them.

    Enter this with the scheduler in place that the call will use. `defaults` are the arguments that every
    call gets. A call may leave those unread, as it does a default negative prompt when it turns guidance off.
    """
    _check_lengths(arguments)
    if not _settings(arguments.get("negative_prompt")) and "negative_prompt" not in parameters(pipeline):
        arguments = {name: value for name, value in arguments.items() if name != "negative_prompt"}
    with family_of(pipeline).calling(pipeline, dict(arguments)) as adapted:
        if not has_own_sampler(pipeline):
            renamed = "guidance_scale" in arguments.keys() - adapted.keys()
            requested = [
                name
                for name in (*_NEEDING_GUIDANCE, "eta")
                if _settings(adapted.get(name)) - _settings((defaults or {}).get(name))
                and name in parameters(pipeline)
            ]
            if "eta" in requested:
                _check_eta(pipeline)
            if needing := [name for name in requested if name in _NEEDING_GUIDANCE]:
                _check_guided(pipeline, adapted, needing[0], scale_was_renamed=renamed)
        with _refusing_no_steps(pipeline, adapted):
            yield adapted


def no_effect(option: str, cause: str, remedy: str = "Leave it out.") -> InputError:
    """Return the refusal of an option that would have no effect. `cause` must name no flag or path."""
    spelt = flag(option) if option in Sampling.model_fields else f"--pipeline-arg {option}"
    return InputError(
        f"{spelt} would have no effect: {cause}. {remedy}",
        option=option,
        reason=f"It would have no effect: {cause}.",
    )


def check_multiple(option: str, value: int, factor: int) -> None:
    """Refuse a height or a width that is not a multiple of `factor`."""
    if value % factor:
        rest = f"is {value}, but must be a multiple of {factor}."
        raise InputError(f"{flag(option)} {rest}", option=option, reason=f"The {option} {rest}")


def check_output_size(pipeline: Pipeline, sampling: Sampling, shape: tuple[int, ...]) -> None:
    """Refuse a size or a number of frames that the pipeline has changed. `shape` is that of an output."""
    accepted = [] if has_own_sampler(pipeline) else parameters(pipeline)
    for name, made in zip(("width", "height", "num_frames"), shape[-2::-1], strict=False):
        if name in accepted and (requested := getattr(sampling, name)) not in (None, made):
            if name != "num_frames" and "max_area" not in accepted and requested % made == 0:
                continue  # no rounding: the VAE enlarges by less than the pipeline assumes, whatever the size
            cause = f"is {requested}, but this model changes that to {made}."
            by_area = ", or add --pipeline-arg max_area=N with the area in pixels" * ("max_area" in accepted)
            raise InputError(
                f"{flag(name)} {cause} Give {flag(name)} {made}{by_area}.",
                option=name,
                reason=f"The {name} {cause}",
            )


def _texts(value: object) -> list[str]:
    return [text for text in (value if isinstance(value, list | tuple) else [value]) if isinstance(text, str)]


def _settings(value: object) -> set[object]:
    """Return the texts or the number that an argument asks for. A blank and a weight of 0 ask for nothing."""
    if isinstance(value, int | float):
        return {value} if value else set()
    return {text for text in _texts(value) if text.strip()}


def _check_lengths(arguments: Arguments) -> None:
    for name in (*_PROMPTS, *_NEGATIVE_PROMPTS):
        if (length := max(map(len, _texts(arguments.get(name))), default=0)) > MAX_PROMPT_CHARACTERS:
            reason = f"{name} has {length:,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}."
            raise InputError(f"{reason} Shorten it.", option=name, reason=reason)


def _check_guided(pipeline: Pipeline, arguments: Arguments, name: str, *, scale_was_renamed: bool) -> None:
    """Refuse the argument `name` if the call runs without classifier-free guidance."""
    scale = "true_cfg_scale" if "true_cfg_scale" in parameters(pipeline) else "guidance_scale"
    arguments = with_defaults(pipeline.__call__, arguments)
    value = arguments.get(scale)
    if not isinstance(value, int | float) or _is_guided(pipeline, arguments, scale, value):
        return
    remedy = "Leave it out or blank" if name in _NEGATIVE_PROMPTS else "Give 0"
    if not _is_guided(pipeline, arguments, scale, 4):
        raise no_effect(name, "this model never runs classifier-free guidance", f"{remedy}.")
    scale = "guidance_scale" if scale_was_renamed else scale
    change = "--guidance-scale 4" if scale == "guidance_scale" else f"--pipeline-arg {scale}=4"
    cause = f"it is read only under guidance, which is off at a {scale} of {value:g}"
    raise no_effect(name, cause, f"{remedy}, or turn guidance on, as with {change}.")


def _is_guided(pipeline: Pipeline, arguments: Arguments, scale: str, value: float) -> bool:
    """Return whether the pipeline runs an unconditional branch when its argument `scale` has this value."""
    if scale == "guidance_scale":
        # Pipelines store their arguments under these names, and work the answer out from them.
        called = copy.copy(pipeline)
        vars(called).update({f"_{name}": item for name, item in (arguments | {scale: value}).items()})
        with suppress(AttributeError):
            return bool(called.do_classifier_free_guidance)
    return value > 1


def _check_eta(pipeline: Pipeline) -> None:
    """Refuse an eta that the pipeline would not hand to its scheduler."""
    if not hasattr(pipeline, "prepare_extra_step_kwargs"):
        return
    if "eta" not in inspect.signature(pipeline.scheduler.step).parameters:
        cause = f"{type(pipeline.scheduler).__name__} takes none"
        raise no_effect("eta", cause, "Give eta=0, or --scheduler ddim.")


@contextmanager
def _refusing_no_steps(pipeline: Pipeline, arguments: Arguments) -> Iterator[None]:
    """Refuse a strength that leaves no step. Pipelines round it differently, so their answer is checked."""

    def get_timesteps(original: Callable[..., tuple[Sized, ...]], *args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        if isinstance(result, tuple) and not len(result[0]):
            strength = with_defaults(pipeline.__call__, arguments)["strength"]
            reason = f"A strength of {strength:g} leaves none of the steps."
            raise InputError(
                f"{reason} Raise --pipeline-arg strength or --num-inference-steps, so that their product is "
                "at least 1.",
                option="strength",
                reason=f"{reason} Raise it or the number of steps, so that their product is at least 1.",
            )
        return result

    takes_strength = "strength" in parameters(pipeline) and hasattr(pipeline, "get_timesteps")
    with wrapped(pipeline, "get_timesteps", get_timesteps) if takes_strength else nullcontext():
        yield
