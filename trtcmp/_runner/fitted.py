"""What a schedule of skipped steps was fitted to, and the refusal of anything else."""

import json
from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

from trtcmp._core.errors import InputError, some
from trtcmp._core.files import digest
from trtcmp._inputs.commands import TuneConfig
from trtcmp._inputs.sampling import LOOP_ARGUMENTS, Sample, Sampling
from trtcmp._pipelines.calls import with_defaults
from trtcmp._pipelines.family import Arguments
from trtcmp._pipelines.patching import intercepted_calls
from trtcmp._pipelines.probing import Stop, try_out
from trtcmp._runner.spec import Spec

Settings = dict[str, str]

STEPS, _SCHEDULER, _CONFIG = "num_inference_steps", "scheduler", "scheduler."


def settings_of(pipeline: Any, arguments: Arguments) -> Settings:
    """`arguments` include the call's defaults."""
    scheduler = getattr(pipeline, "scheduler", None)
    found = {name: arguments[name] for name in (STEPS, *LOOP_ARGUMENTS) if arguments.get(name) is not None}
    kind: Any = type(scheduler)
    found[_SCHEDULER] = kind.__name__
    taken = signature(kind.__init__).parameters  # a config keeps the keys of earlier schedulers
    found |= {f"{_CONFIG}{k}": value for k, value in getattr(scheduler, "config", {}).items() if k in taken}
    return {name: json.dumps(value, default=lambda array: array.tolist()) for name, value in found.items()}


def settings_for(pipeline: Any, sampling: Sampling, sample: Sample) -> Settings:
    """Those that a sample would have. Nothing runs."""
    found: Settings = {}

    def note(arguments: Arguments, proceed: Callable[..., Any]) -> None:
        found.update(settings_of(pipeline, with_defaults(proceed, arguments)))
        raise Stop

    with intercepted_calls(pipeline, note):
        try_out(pipeline, sampling, sample)
    return found


def check_fitted(spec: Spec, settings: Settings) -> None:
    skipping, schedule = spec.variant.skipping, spec.schedule
    if not (skipping and schedule):
        return
    then, now = (
        {name: json.loads(text) for name, text in each.items()} for each in (schedule.settings, settings)
    )
    # Another release of diffusers may have other keys in a config.
    names = [name for name in then | now if not name.startswith(_CONFIG) or (name in then and name in now)]
    if not (changed := [name for name in names if then.get(name) != now.get(name)]):
        return
    changes = [f"{name} {then.get(name)!s:.60}, not {now.get(name)!s:.60}" for name in changed]
    count = max(1, round(len(schedule.computed) * now.get(STEPS, 1) / then.get(STEPS, now.get(STEPS, 1))))
    options = {"variant": skipping.source, "computed_steps": count, **_options(now, spec.sampling, changed)}
    options["name"] = f"{skipping.source[:48]}-{count}calls-{digest(settings)[:4]}"
    command = TuneConfig.command_line(spec.bundle.root, values=options)
    raise InputError(
        f"{spec.name}'s skipped steps hold only for what they were fitted to: {some(changes)}. "
        f"Ask for that, or fit these: {command}"
    )


def _options(now: Mapping[str, Any], sampling: Sampling, changed: list[str]) -> dict[str, Any]:
    config = {name.removeprefix(_CONFIG): now[name] for name in changed if name.startswith(_CONFIG)}
    return {
        STEPS: now.get(STEPS),
        "scheduler": now[_SCHEDULER],
        "scheduler_args": sampling.scheduler_args | config,
        "pipeline_args": {name: now[name] for name in LOOP_ARGUMENTS if name in now},
    }
