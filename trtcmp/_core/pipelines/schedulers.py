"""Making the scheduler that --scheduler names, and refusing one that does not suit the model."""

import ast
import inspect
import textwrap
from collections.abc import Mapping
from functools import cache, wraps
from typing import Any

import diffusers
from diffusers import SchedulerMixin

from trtcmp._core.pipelines.call_checks import no_effect
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError, choose, suggest

STEP_ARGUMENTS = ["model_output", "timestep", "sample"]  # the first parameters of most schedulers' `step`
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


def make_scheduler(pipeline: Pipeline, name: str | None, arguments: Mapping[str, object]) -> SchedulerMixin:
    """Make a scheduler from the config of the pipeline's, with `arguments` laid over it.

    `name` is a short name or one of diffusers' classes. None keeps the class that the pipeline has.
    """
    if (current := getattr(pipeline, "scheduler", None)) is None:
        raise no_effect("scheduler", f"{type(pipeline).__name__} has no scheduler")
    cls: Any = type(current) if name is None else _named_class(name)
    changes_class = cls is not type(current)
    accepted = list(inspect.signature(cls.__init__).parameters)[1:]
    for key in arguments:
        if key not in accepted:
            raise InputError(f"--scheduler-arg: {cls.__name__} takes no {key!r}. {suggest(key, accepted)}")
    if "shift" in arguments and {**current.config, **arguments}.get("use_dynamic_shifting"):
        raise InputError(
            "--scheduler-arg shift would have no effect: this scheduler works its shift out from the image's "
            "size. Leave it out, or add --scheduler-arg use_dynamic_shifting=false.",
            option="scheduler_args",
        )
    if changes_class and current.config.get(ZERO_SNR) and ZERO_SNR not in accepted:
        raise InputError(
            f"{cls.__name__} does not suit this model, whose noise levels end at zero SNR. "
            "Choose a --scheduler such as euler, ddim or dpm++."
        )
    if _predicts_flow(current) and "use_flow_sigmas" in accepted:
        shift = current.config.get("flow_shift", current.config.get("shift", 1.0))
        arguments = {
            "use_flow_sigmas": True,
            "prediction_type": "flow_prediction",
            "flow_shift": shift,
            **arguments,
        }
    # from_config drops the keys that the current scheduler left at their defaults, even those set here.
    config = {**current.config, **arguments}
    config["_use_default_values"] = [
        key for key in config.get("_use_default_values", ()) if key not in arguments
    ]
    try:
        scheduler = (_adapted_to(pipeline.__class__, cls) if changes_class else cls).from_config(config)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InputError(f"{cls.__name__} cannot be set up for this model: {error}") from None
    if changes_class:
        _check_suits(pipeline, scheduler)
    return scheduler


def _named_class(name: str) -> type[SchedulerMixin]:
    if name.endswith("Scheduler") and hasattr(diffusers, name):
        return getattr(diffusers, name)
    return getattr(diffusers, SHORT_NAMES[choose("scheduler", name.replace("_", "-"), SHORT_NAMES)])


@cache
def _adapted_to(pipeline_class: type, cls: type[SchedulerMixin]) -> type[SchedulerMixin]:
    """Return the scheduler class, or a subclass, whose `step` takes every keyword that the pipeline passes.

    Most pipelines check the signature first, but DDPM's and DDIM's do not. A scheduler that takes no
    generator draws no noise, so that keyword can be dropped. Dropping any other would change the result.
    """
    parameters = inspect.signature(cls.step).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return cls
    missing = _step_keywords(pipeline_class) - parameters.keys()
    if essential := sorted(missing - {"generator"}):
        raise InputError(
            f"{cls.__name__} does not take {essential[0]}, which {pipeline_class.__name__} gives its "
            "scheduler at every step. Choose another --scheduler."
        )

    @wraps(cls.step)
    def step(self: SchedulerMixin, *args: object, generator: object = None, **kwargs: object) -> object:
        return cls.step(self, *args, **kwargs)

    return type(cls.__name__, (cls,), {"step": step, "__module__": cls.__module__}) if missing else cls


def _step_keywords(pipeline_class: type) -> set[str]:
    """Read from the pipeline's source which keywords it always passes to `self.scheduler.step`."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(pipeline_class.__call__)))
    except (OSError, SyntaxError):  # a class that was defined interactively has no source
        return set()
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    steps = (call for call in calls if ast.unparse(call.func) == "self.scheduler.step")
    return {keyword.arg for call in steps for keyword in call.keywords if keyword.arg}


def _predicts_flow(scheduler: SchedulerMixin) -> bool:
    """Return whether the scheduler is set up for a flow-matching model."""
    if "prediction_type" not in inspect.signature(type(scheduler).__init__).parameters:
        return "FlowMatch" in type(scheduler).__name__
    return scheduler.config.prediction_type == "flow_prediction"


def _check_suits(pipeline: Pipeline, scheduler: SchedulerMixin) -> None:
    """Refuse a scheduler with which the pipeline would run without an error, and generate noise."""
    name = type(scheduler).__name__
    if _predicts_flow(scheduler) != _predicts_flow(pipeline.scheduler):
        predicts = "predicts" if _predicts_flow(pipeline.scheduler) else "does not predict"
        raise InputError(
            f"{name} does not suit this model, which {predicts} a flow. Choose another --scheduler."
        )
    scales_input = "scale_model_input" in inspect.unwrap(type(pipeline).__call__).__code__.co_names
    if getattr(scheduler, "init_noise_sigma", 1) != 1 and not scales_input:
        raise InputError(
            f"{name} needs its input scaled, which {type(pipeline).__name__} does not do. "
            "Choose a --scheduler such as ddim, ddpm or dpm++."
        )
