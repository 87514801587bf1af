"""What each command calls and prints. A function's docstring is its command's help.

Each command imports its libraries when it runs, so that --help is instant.
"""

import json
import os
from collections.abc import Callable
from functools import wraps
from itertools import chain
from pathlib import Path
from statistics import median
from textwrap import indent
from typing import TYPE_CHECKING, Any, TypeVar

from typer import Exit

from trtcmp._util import torchrun
from trtcmp._util.console import format_bytes, say, show, table, warn
from trtcmp._util.errors import InputError

if TYPE_CHECKING:
    from trtcmp._config import commands as configs

_Config = TypeVar("_Config", bound="configs.RunOptions")


def _led_by_rank_0(command: Callable[[_Config], None]) -> Callable[[_Config], None]:
    """Under torchrun, run the command on rank 0, while the other ranks serve its engine calls."""

    @wraps(command)
    def led(config: _Config) -> None:
        from trtcmp._leaves.ranks.launching import on_ranks

        on_ranks(command, config, quiet=True)

    return led


def build(config: "configs.BuildConfig") -> None:
    """Calibrate a model, export it to ONNX and compile its engines."""
    from trtcmp._build.start import start_build

    _print_bundle(start_build(config))


def compile(config: "configs.CompileConfig") -> None:
    """Compile a bundle's ONNX graphs for another GPU. The source model is not needed."""
    from trtcmp._build.toolchains import toolchain_for
    from trtcmp._core.compiler.plans import compile_bundle

    toolchain, cache = toolchain_for(config, ())
    _print_bundle(compile_bundle(config.bundle, toolchain, cache, config.variant, config.force).root)


def _print_bundle(folder: Path) -> None:
    """Print a row for each component of each variant."""
    from trtcmp._bundle.bundle import open_bundle
    from trtcmp._leaves.report.wording import size

    manifest = open_bundle(folder).manifest
    rows = [["variant", "component", "type", "quantized", "target", "plan"]]
    for name, variant in manifest.variants.items():
        for component_name, component in variant.components.items():
            layers = manifest.recorded[component_name].layers
            total = sum(
                layer.kind != "attention" or layer_name in component.quantized
                for layer_name, layer in layers.items()
            )
            quantized, compiled = f"{len(component.quantized)} of {total} layers", ["none", "none"]
            if plan := component.current_plan:
                compiled = [plan.card or plan.target, size(manifest.files[plan.path].bytes)]
            precision = component.precision or component.dtype
            precision += f", {component.ranks} ranks" if component.split else ""
            rows.append([name, component_name, precision, quantized, *compiled])
    show(indent(table(rows, len(rows[0])), " "))
    show(f"Bundle: {folder}")


@_led_by_rank_0
def compare(config: "configs.CompareConfig") -> None:
    """Run a bundle's variants against its reference, and give a verdict."""
    from trtcmp._compare.start import start_comparison
    from trtcmp._leaves.report.terminal import print_summary

    report = start_comparison(config)
    print_summary(report)
    raise Exit(0 if report.verdict == "pass" else 1)


@_led_by_rank_0
def tune(config: "configs.TuneConfig") -> None:
    """Find the fastest precision, layers and steps that pass a gate, and add them as the default variant."""
    from trtcmp._leaves.tuning.report import summary
    from trtcmp._leaves.tuning.start import start_tuning

    tuning = start_tuning(config)
    print(summary(tuning))
    raise Exit(0 if tuning.verdict == "pass" else 1)


@_led_by_rank_0
def generate(config: "configs.GenerateConfig") -> None:
    """Make images or video with one variant's engines."""
    from trtcmp._leaves.deployment.generation import generate_files

    run = generate_files(config)
    for sample in run.samples:
        show(Path(config.out, str(sample.file)))
        if sample.blanked:
            warn(f"The pipeline's safety checker blanked {sample.file}.")
    first, *later = run.stages_ms
    rows = [["stage", "first batch, ms", *([f"median of {len(later)} later, ms"] if later else [])]]
    for stage, first_ms in first.items():
        times = [first_ms, *([median(batch[stage] for batch in later)] if later else [])]
        rows.append([stage.replace("_", " "), *(f"{value:.1f}" for value in times)])
    where = "CPU with ONNX Runtime, not an engine's latency" if run.device == "CPU" else run.device
    show(f"Times on the {where}. The first batch includes warming up.")
    show(indent(table(rows), " "))
    show(f"Loop: {run.loop}" + (f", because {run.loop_reason}" if run.loop_reason else ""))


@_led_by_rank_0
def serve(config: "configs.ServeConfig") -> None:
    """Answer OpenAI's image API with one variant's engines."""
    from trtcmp._leaves.server.start import serve

    serve(config)


def pack(config: "configs.PackConfig") -> None:
    """Copy a bundle for shipping, with the rest of its pipeline and without the build's inputs."""
    from trtcmp._bundle.bundle import open_bundle
    from trtcmp._leaves.deployment.pack import pack_bundle

    packed = open_bundle(pack_bundle(config))
    files = packed.manifest.files.values()
    show(f"Bundle: {packed.root} ({len(files)} files, {format_bytes(sum(file.bytes for file in files))})")


def verify(config: "configs.VerifyConfig") -> None:
    """Check a bundle's hashes, and that the deployed plans are the ones that passed `compare`."""
    from trtcmp._leaves.deployment.verify import verify
    from trtcmp._leaves.report.wording import plain

    result = verify(config)
    for finding in result.findings:
        show(plain(f"{'ok  ' if finding.ok else 'FAIL'}  {finding.file}: {finding.detail}"))
    for note in result.notes:
        show(plain(note))
    raise Exit(0 if result.verdict == "pass" else 1)


def export_triton(config: "configs.ExportTritonConfig") -> None:
    """Write a Triton model repository for a variant's classic TensorRT plans."""
    from trtcmp._bundle.schedule import SCHEDULE
    from trtcmp._core.compiler.compatibility import served_gpus
    from trtcmp._leaves.deployment.triton import export_repository

    models = export_repository(config.bundle, config.out, config.variant, config.target, config.name)
    if schedule := next((model.folder / SCHEDULE for model in models if model.schedule), None):
        warn(
            f"Triton runs single calls, so the client must do the skipping. {schedule} has the steps at "
            "which to call the denoiser, and the weights for what the scheduler takes at each."
        )
    for model in models:
        for file, plan in model.plans.items():
            release = plan.compiler_version + (" or later" if plan.version_compatible else "")
            show(f"{model.folder}: {file} needs TensorRT {release}, on {served_gpus(plan)}")
    plans = [plan for model in models for plan in model.plans.values()]
    if any(plan.version_compatible for plan in plans):
        say("Start tritonserver with --backend-config=tensorrt,version-compatible=true")
    if any(plan.weight_streaming for plan in plans):
        warn(
            "These plans can stream their weights, but config.pbtxt sets no budget: they must fit on the GPU."
        )


def score(config: "configs.ScoreConfig") -> None:
    """Judge images or videos from any source against reference ones.

    Two folders are paired by file name. The exit status is 1 if a gate fails.
    """
    from trtcmp._leaves.report.terminal import print_score
    from trtcmp._leaves.score import start_scoring

    result = start_scoring(config)
    if config.as_json:
        show(result.model_dump_json(indent=1))
    else:
        print_score(result)
    raise Exit(0 if result.verdict == "pass" else 1)


def weights(config: "configs.WeightsConfig") -> None:
    """Measure how much each number format rounds a model's weights. Needs no calibration and no GPU."""
    from trtcmp._config.commands import WORST_LAYERS_SHOWN
    from trtcmp._leaves.weights.formats import FORMATS
    from trtcmp._leaves.weights.measure import measure_weights
    from trtcmp._leaves.weights.terminal import render

    if config.as_json and config.top is not None:
        raise InputError("--top shortens the table, but --json always lists every layer. Drop one.")
    result = measure_weights(
        config.model,
        tuple(FORMATS) if config.precision is None else config.precision,
        include=config.include,
        exclude=config.exclude,
        threads=config.threads or min(4, os.cpu_count() or 1),
        histogram=config.histogram,
        revision=config.revision,
        weight_variant=config.weight_variant,
    )
    top = WORST_LAYERS_SHOWN if config.top is None else config.top
    show(json.dumps(result, indent=2, allow_nan=False) if config.as_json else render(result, top))


def inspect(config: "configs.InspectConfig") -> None:
    """Show what each variant quantizes, its scales, I/O and kernels, and what will not run fast."""
    from trtcmp._leaves.inspection.start import start_inspection
    from trtcmp._leaves.inspection.terminal import render

    inspection = start_inspection(config)
    show(inspection.model_dump_json(indent=1) if config.as_json else render(inspection))


def doctor(config: "configs.DoctorConfig") -> None:
    """Check the driver, GPU and compilers, by building and running a miniature model."""
    from trtcmp._leaves.doctor.doctor import Check, examine

    checks: list[Check] = []
    rank_checks: list[Check] | None = []
    if torchrun.world_size() > 1:
        torchrun.take_own_gpu()
        from trtcmp._leaves.doctor.collectives import examine_ranks

        if (rank_checks := examine_ranks()) is None:
            return
    for check in chain(examine(), rank_checks or ()):
        checks.append(check)
        if not config.as_json:
            remedy = f"\n{'':13}{check.remedy}" if check.remedy else ""
            show(f"{check.status:13}{check.name}: {check.detail}{remedy}")
    problems, skipped = (
        sum(check.status == status for check in checks) for status in ("problem", "not checked")
    )
    if config.as_json:
        show(json.dumps({"format_version": 1, "checks": [check._asdict() for check in checks]}, indent=1))
    else:
        show(f"Problems: {problems}. Not checked: {skipped}.")
    raise Exit(InputError.exit_status if problems else 0)


COMMANDS: dict[str, Callable[[Any], None]] = {
    run.__name__.replace("_", "-"): run
    for run in (
        build,
        compile,
        compare,
        tune,
        generate,
        serve,
        pack,
        verify,
        export_triton,
        score,
        weights,
        inspect,
        doctor,
    )
}
