"""Which variant is to run, and how. This module imports no torch, so that a refusal comes at once."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from trtcmp._bundle.bundle import Bundle, open_bundle
from trtcmp._bundle.manifest import REFERENCE, Variant
from trtcmp._bundle.model_ref import Lora
from trtcmp._bundle.schedule import FORMAT_VERSION, MAX_BYTES, SkipSchedule
from trtcmp._config.commands import (
    RANGE_OPTIONS,
    LoadConfig,
    LoopOptions,
    RankOptions,
    SampleOptions,
    TuneConfig,
)
from trtcmp._config.sampling import Sampling, flag
from trtcmp._core.inputs.media import read_image
from trtcmp._core.loaders.lora_files import find_loras
from trtcmp._core.loaders.source import rebuild_advice
from trtcmp._core.loaders.trust import with_permissions
from trtcmp._runtime.backends import TENSORRT, choose_runtime, files_to_run, is_emulated, why_unrunnable
from trtcmp._util import torchrun
from trtcmp._util.errors import InputError, choose
from trtcmp._util.records import read_stored

if TYPE_CHECKING:
    from trtcmp._runtime.engine import Engine


class RankDriver(Protocol):
    """Opens engines on the ranks that torchrun started."""

    def open_engine(
        self, run_config: "RunConfig", name: str, leave_bytes: int | None, vae: object
    ) -> "Engine | None":
        """Open one of a variant's components, or return None if rank 0 is to run that one alone."""


# Set on rank 0 for as long as the other ranks follow its command.
rank_driver: ContextVar[RankDriver | None] = ContextVar("rank_driver", default=None)


@dataclass(frozen=True)
class RunConfig:
    """Everything that `open_runner` needs to know to run one variant."""

    bundle: Bundle
    name: str  # of the variant
    sampling: Sampling
    runtime: str
    loop: str = "pipeline"  # or "fused"
    model: Any = None  # in place of the bundle's source: a Hub id, a path, or a pipeline to use as it is
    offload: bool = False
    eager: bool = False  # if set, eager PyTorch runs the source model, with no engines
    label: str = ""  # in a comparison, its name in the report and its folder in the run
    skips: bool | SkipSchedule = True  # True for the variant's skip schedule, False for none, or another
    loras: tuple[Lora, ...] = ()  # to swap in
    cfg_parallel: bool = False
    deployed: bool = False  # whether it makes outputs for a user, and not for a comparison or a tuning

    @property
    def may_run_every_step(self) -> bool:
        """Whether a call that the skip schedule was not fitted to runs every step, rather than be refused."""
        return self.deployed and self.name == self.bundle.manifest.default_variant

    @property
    def ranks(self) -> int:
        return 1 if self.eager else self.variant.ranks * (2 if self.cfg_parallel else 1)

    @property
    def variant(self) -> Variant:
        return self.bundle.manifest.variants[self.name]

    @property
    def on_gpu(self) -> bool:
        return self.runtime == TENSORRT

    @cached_property
    def schedule(self) -> SkipSchedule | None:
        if isinstance(self.skips, SkipSchedule):
            return self.skips
        if self.eager or not (self.skips and self.variant.skipping):
            return None
        return read_stored(
            SkipSchedule, self.bundle.file(self.variant.skipping.path), FORMAT_VERSION, MAX_BYTES
        )

    @property
    def equal_cost_run(self) -> "RunConfig | None":
        """For a variant that skips steps, equal-cost sampling: its engines, with fewer steps and no skips."""
        if not (skipping := self.variant.skipping):
            return None
        fewer = self.sampling.with_steps(skipping.control_steps)
        return replace(self, skips=False, sampling=fewer, label=f"{self.label}~control")

    @property
    def notes(self) -> list[str]:
        """What a reader of its results should know."""
        emulated = (
            f"{self.name}'s NVFP4 is emulated: ONNX Runtime rounds to the same values with standard "
            "operators. Its time says nothing of a GPU's."
        )
        return [emulated] if is_emulated(self.variant, self.runtime) else []

    def files(self) -> dict[str, str]:
        """Check the files that will run, and return their hashes by path."""
        return files_to_run(self.bundle, self.name, self.runtime)

    def check(self, *, pictures_later: bool = False) -> None:
        """Check the sizes, hashes, compiler, version and GPU, before anything is loaded or deserialized.

        With `pictures_later`, input images may be missing, since each call will bring its own.
        """
        _check_served(self.bundle, self.sampling, self.model)
        if not pictures_later:
            self.bundle.refuse_blanks(self.sampling)
        if self.variant.has_stale_schedule and self.skips is True and not self.eager:
            command = TuneConfig.command_line(self.bundle.root, values=self.variant.refit_options(self.name))
            raise InputError(
                f"{self.name}'s skipped steps were fitted to earlier engines of {self.variant.parent}. "
                f"To fit them again: {command}"
            )
        if self.loras:
            require_swapping(self.bundle, "--lora")
        if reason := why_unrunnable(self.variant, self.runtime):
            raise InputError(f"{self.name} cannot run here: {reason}")
        if self.ranks > 1 and self.loop == "fused":
            raise InputError("--loop fused cannot be had on several ranks. Use --loop pipeline.")
        self.files()


def check_ranks(run_configs: Sequence[RunConfig]) -> None:
    """Refuse a command unless the variant that needs the most ranks uses all that torchrun started."""
    widest = max(run_configs, key=lambda run_config: run_config.ranks)
    if widest.ranks != torchrun.world_size() and (widest.ranks > 1 or rank_driver.get()):
        name = f"{widest.name} with --cfg-parallel" if widest.cfg_parallel else widest.name
        raise InputError(torchrun.wrong_count(name, widest.ranks))


def reference_config(config: LoopOptions, *, eager: bool = False) -> RunConfig:
    """Open the bundle that a command names, and return how its reference is to run.

    Set `eager` if the command also runs the source model in eager PyTorch.
    """
    bundle = with_permissions(open_bundle(config.bundle), config, eager=eager)
    sampling = with_options(bundle, bundle.sampling, config.sampling)
    loop = "fused" if choose("loop", config.loop, ("auto", "fused", "pipeline")) == "fused" else "pipeline"
    runtime = choose_runtime(config.runtime)
    run_config = RunConfig(bundle, REFERENCE, sampling, runtime, loop, config.model, config.offload)
    if isinstance(config, SampleOptions):
        components = {*bundle.manifest.recorded, *bundle.manifest.source.files}
        loras = find_loras(config.lora or (), components, bool(config.allow_pickle))
        run_config = replace(run_config, loras=loras)
    cfg_parallel = isinstance(config, RankOptions) and config.cfg_parallel
    return replace(run_config, cfg_parallel=cfg_parallel, deployed=isinstance(config, LoadConfig))


def require_swapping(bundle: Bundle, option: str) -> None:
    """Refuse `option` unless the bundle was built with --swap-lora."""
    if not bundle.manifest.layout.swap_lora:
        raise InputError(
            f"{option} cannot reach the weights, which are compiled into the engines of {bundle.root}. "
            f"To build it with --swap-lora: {rebuild_advice(bundle, None, swap_lora=True)}"
        )


def with_options(bundle: Bundle, sampling: Sampling, options: Mapping[str, object]) -> Sampling:
    """Apply options to a sampling. An input image of another size is scaled to the engines' size."""
    sampling = sampling.updated(options)
    if _has_other_size(sampling.image, bundle.sampling.image) or options.get("control_image"):
        smallest = {name: bundle.manifest.served[name][0] for name in ("height", "width")}
        sampling = sampling.with_(
            **{name: getattr(sampling, name) or size for name, size in smallest.items()}
        )
    return sampling


def _has_other_size(image: str | None, built: str | None) -> bool:
    """Tell whether an input image may differ in size from the one that the bundle was built with.

    If it does not, no size must be set, since some pipelines' outputs are not of their input's size.
    """
    if image is None or image == built:
        return False
    readable = built is not None and Path(built).is_file() and Path(image).is_file()
    return not readable or read_image(image).shape != read_image(str(built)).shape


def _check_served(bundle: Bundle, sampling: Sampling, model: object) -> None:
    """Refuse sizes outside the engines' shape ranges, with the one command that builds for all of them."""
    problems: dict[str, str] = {}
    changes: dict[str, object] = {}
    for name, (least, most) in bundle.manifest.served.items():
        value = getattr(sampling, name)
        if value is None or least <= value <= most:
            continue
        limits = f"only {least}" if least == most else f"{least} to {most}"
        problems[name] = f"{flag(name)} is {value}, but the engines in {bundle.root} serve {limits}."
        if least == most:
            changes[name] = value
        else:
            changes[RANGE_OPTIONS[name]] = f"{min(least, value)}:{max(most, value)}"
    if problems:
        advice = rebuild_advice(bundle, model, **changes)
        raise InputError(f"{' '.join(problems.values())} To serve it: {advice}", option=next(iter(problems)))
