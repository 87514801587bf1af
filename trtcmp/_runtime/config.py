"""One variant, and how it is to run here. Imports no torch, so that a refusal comes at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trtcmp._bundle.bundle import Bundle, open_bundle
from trtcmp._bundle.manifest import REFERENCE, Variant
from trtcmp._bundle.model_ref import Lora
from trtcmp._bundle.schedule import FORMAT_VERSION, MAX_BYTES, SkipSchedule
from trtcmp._config.commands import LoopOptions, RankOptions, SampleOptions, TuneConfig
from trtcmp._config.sampling import Sampling, flag
from trtcmp._core.inputs.media import read_image
from trtcmp._core.loaders.lora_files import find_loras
from trtcmp._core.loaders.source import rebuild_command
from trtcmp._core.loaders.trust import for_running
from trtcmp._leaves.ranks.launching import lead
from trtcmp._runtime.backends import TENSORRT, choose_runtime, files_to_run, is_emulated, why_unrunnable
from trtcmp._util import torchrun
from trtcmp._util.errors import InputError, choose
from trtcmp._util.records import read_stored


@dataclass(frozen=True)
class RunConfig:
    bundle: Bundle
    name: str  # of the variant
    sampling: Sampling
    runtime: str
    loop: str = "pipeline"  # or "fused"
    model: Any = None  # in place of the bundle's source: a Hub id, a path, or a pipeline to use as it is
    offload: bool = False
    whole: bool = False  # no engines: PyTorch runs the source model's own weights
    label: str = ""  # in a comparison, its name in the report and its folder in the run
    skips: bool | SkipSchedule = True  # the variant's own skipped steps, none, or those of a trial
    loras: tuple[Lora, ...] = ()  # to swap in
    cfg_parallel: bool = False

    @property
    def ranks(self) -> int:
        return 1 if self.whole else self.variant.ranks * (1 + self.cfg_parallel)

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
        if self.whole or not (self.skips and self.variant.skipping):
            return None
        return read_stored(
            SkipSchedule, self.bundle.file(self.variant.skipping.path), FORMAT_VERSION, MAX_BYTES
        )

    @property
    def control(self) -> "RunConfig | None":
        """Where it skips steps: plain sampling on its engines, with as many calls."""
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
        return [emulated] * is_emulated(self.variant, self.runtime)

    def files(self) -> dict[str, str]:
        return files_to_run(self.bundle, self.name, self.runtime)

    def check(self, *, pictures_later: bool = False) -> None:
        """Sizes, hashes, compiler, version and GPU, before anything is loaded or deserialized."""
        _check_served(self.bundle, self.sampling)
        if not pictures_later:
            self.bundle.refuse_blanks(self.sampling)
        if self.variant.has_stale_schedule and self.skips is True and not self.whole:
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


def check_ranks(specs: Sequence[RunConfig]) -> None:
    """The one that needs most must use them all."""
    widest, started = max(specs, key=lambda spec: spec.ranks), torchrun.world_size()
    if widest.ranks != started and (widest.ranks > 1 or lead.get()):
        raise InputError(
            torchrun.wrong_count(widest.name + " with --cfg-parallel" * widest.cfg_parallel, widest.ranks)
        )


def reference_config(config: LoopOptions, *, whole: bool = False) -> RunConfig:
    """`whole` is for a command that also runs the source model in PyTorch."""
    bundle = for_running(open_bundle(config.bundle), config, whole=whole)
    sampling = with_options(bundle, bundle.sampling, config.sampling)
    loop = "fused" if choose("loop", config.loop, ("auto", "fused", "pipeline")) == "fused" else "pipeline"
    spec = RunConfig(
        bundle, REFERENCE, sampling, choose_runtime(config.runtime), loop, config.model, config.offload
    )
    if isinstance(config, SampleOptions):
        components = {*bundle.manifest.recorded, *bundle.manifest.source.files}
        spec = replace(spec, loras=find_loras(config.lora or (), components, bool(config.allow_pickle)))
    return replace(spec, cfg_parallel=isinstance(config, RankOptions) and config.cfg_parallel)


def require_swapping(bundle: Bundle, option: str) -> None:
    if not bundle.manifest.layout.swap_lora:
        raise InputError(
            f"{option} cannot reach the weights, which are compiled into the engines of {bundle.root}. "
            "Build it with --swap-lora."
        )


def with_options(bundle: Bundle, sampling: Sampling, options: Mapping[str, object]) -> Sampling:
    """A picture of another size is scaled to the engines' own."""
    sampling = sampling.updated(options)
    if _has_other_size(sampling.image, bundle.sampling.image) or options.get("control_image"):
        sides = {name: bundle.manifest.served[name][0] for name in ("height", "width")}
        sampling = sampling.with_(**{name: getattr(sampling, name) or size for name, size in sides.items()})
    return sampling


def _has_other_size(picture: str | None, built: str | None) -> bool:
    """Where a pipeline's output is not of its picture's size, the size that was built must stay as it is."""
    if picture is None or picture == built:
        return False
    known = built is not None and Path(built).is_file() and Path(picture).is_file()
    return not known or read_image(picture).shape != read_image(str(built)).shape


def _check_served(bundle: Bundle, sampling: Sampling) -> None:
    manifest = bundle.manifest
    for name, (least, most) in manifest.served.items():
        value = getattr(sampling, name)
        if value is None or least <= value <= most:
            continue
        command = rebuild_command(manifest.source, bundle.root)
        change = f"{flag(name)} {value}"
        if least < most:
            change = f"{flag(name).removesuffix('-size')}-range {min(least, value)}:{max(most, value)}"
        raise InputError(
            f"{flag(name)} is {value}, but the engines in {bundle.root} serve "
            f"{f'only {least}' if least == most else f'{least} to {most}'}. To serve it: {command} {change}"
        )
