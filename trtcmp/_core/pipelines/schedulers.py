"""Choosing one of diffusers' schedulers by a short name."""

import ast
import inspect
import textwrap
from functools import cache, wraps
from typing import Any

import diffusers

from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError, choose, suggest

STEP_ARGUMENTS = ["model_output", "timestep", "sample"]  # the first of a usual scheduler's step
ZERO_SNR = "rescale_betas_zero_snr"
SHORT_NAMES = {
    "ddim": "DDIMScheduler",
    "ddpm": "DDPMScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler-a": "EulerAncestralDiscreteScheduler",
    "euler-ancestral": "EulerAncestralDiscreteScheduler",
    "heun": "HeunDiscreteScheduler",
    "dpm++": "DPMSolverMultistepScheduler",
    "deis": "DEISMultistepScheduler",
    "unipc": "UniPCMultistepScheduler",
    "pndm": "PNDMScheduler",
    "lms": "LMSDiscreteScheduler",
    "lcm": "LCMScheduler",
    "edm-euler": "EDMEulerScheduler",
    "flow-euler": "FlowMatchEulerDiscreteScheduler",
    "flow-match-euler": "FlowMatchEulerDiscreteScheduler",
}


def make_scheduler(pipeline: Pipeline, name: str | None, arguments: dict[str, Any]) -> Any:
    """A scheduler of the named kind, by default the pipeline's, on the pipeline's noise schedule."""
    if (own := getattr(pipeline, "scheduler", None)) is None:
        raise InputError(f"--scheduler would have no effect: {type(pipeline).__name__} has no scheduler.")
    kind: Any
    if name is None:
        kind = type(own)
    elif name.endswith("Scheduler") and hasattr(diffusers, name):
        kind = getattr(diffusers, name)
    else:
        kind = getattr(diffusers, SHORT_NAMES[choose("scheduler", name.replace("_", "-"), SHORT_NAMES)])
    accepted = list(inspect.signature(kind.__init__).parameters)[1:]
    for key in arguments:
        if key not in accepted:
            raise InputError(f"--scheduler-arg: {kind.__name__} takes no {key!r}. {suggest(key, accepted)}")
    if own.config.get(ZERO_SNR) and ZERO_SNR not in accepted and kind is not type(own):
        raise InputError(
            f"{kind.__name__} does not fit this model, whose noise schedule ends at zero SNR. "
            "Choose a --scheduler such as euler, ddim or dpm++."
        )
    if _predicts_flow(own) and "use_flow_sigmas" in accepted:
        shift = own.config.get("flow_shift", own.config.get("shift", 1.0))
        arguments = {
            "use_flow_sigmas": True,
            "prediction_type": "flow_prediction",
            "flow_shift": shift,
        } | arguments
    # from_config drops what the old scheduler left at its default, even if it is given again here.
    config = dict(own.config) | arguments
    config["_use_default_values"] = [
        key for key in config.get("_use_default_values", ()) if key not in arguments
    ]
    try:
        scheduler = (kind if kind is type(own) else _as_called_by(pipeline.__class__, kind)).from_config(
            config
        )
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InputError(f"{kind.__name__} cannot be set up for this model: {error}") from None
    if kind is not type(own):
        _check_fits(pipeline, scheduler)
    return scheduler


@cache
def _as_called_by(pipeline: type, kind: Any) -> Any:
    """The scheduler's class, able to take the keywords that this pipeline gives to every `step`.

    Most pipelines look at the signature first, but DDPM's and DDIM's do not. A scheduler that takes no
    generator draws no noise, so it can do without one. Any other keyword would have a meaning.
    """
    parameters = inspect.signature(kind.step).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return kind
    lacking = _step_keywords(pipeline) - parameters.keys()
    if others := sorted(lacking - {"generator"}):
        raise InputError(
            f"{kind.__name__} does not take {others[0]}, which {pipeline.__name__} gives its scheduler at "
            "every step. Choose another --scheduler."
        )

    @wraps(kind.step)
    def step(self: Any, *args: Any, generator: object = None, **kwargs: Any) -> Any:
        return kind.step(self, *args, **kwargs)

    return type(kind.__name__, (kind,), {"step": step, "__module__": kind.__module__}) if lacking else kind


def _step_keywords(pipeline: type) -> set[str]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(pipeline.__call__)))
    except (OSError, SyntaxError):  # a class that was typed at a prompt has no source
        return set()
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    steps = (call for call in calls if ast.unparse(call.func) == "self.scheduler.step")
    return {keyword.arg for call in steps for keyword in call.keywords if keyword.arg}


def _predicts_flow(scheduler: Any) -> bool:
    if "prediction_type" not in inspect.signature(type(scheduler).__init__).parameters:
        return "FlowMatch" in type(scheduler).__name__
    return scheduler.config.prediction_type == "flow_prediction"


def _check_fits(pipeline: Pipeline, scheduler: Any) -> None:
    """Refuse the pairs that would run and give noise."""
    name = type(scheduler).__name__
    if _predicts_flow(scheduler) != _predicts_flow(pipeline.scheduler):
        predicts = "predicts" if _predicts_flow(pipeline.scheduler) else "does not predict"
        raise InputError(
            f"{name} does not fit this model, which {predicts} a flow. Choose another --scheduler."
        )
    scales = "scale_model_input" in inspect.unwrap(type(pipeline).__call__).__code__.co_names
    if getattr(scheduler, "init_noise_sigma", 1) != 1 and not scales:
        raise InputError(
            f"{name} needs its input scaled, which {type(pipeline).__name__} does not do. "
            "Choose a --scheduler such as ddim, ddpm or dpm++."
        )
