"""The functions that `import trtcmp` offers. Their arguments are the options in _inputs/commands.py."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from trtcmp._inputs.commands import AUTO, OPTIONS
from trtcmp._inputs.options import completed

if TYPE_CHECKING:
    from trtcmp._deploy.generation import Generation
    from trtcmp._judge.schema import Report
    from trtcmp._sources.source import GivenLora
    from trtcmp._tune.report import Tuning
    from trtcmp._tune.skipping.report import SkipTuning


def build(
    model: Any,
    out: str | Path | None = None,
    *,
    precision: str | Sequence[str] | None = None,
    recipe: str | Path | Mapping[str, Any] | None = None,
    ignored_layers: str | Sequence[str] | None = None,
    name: str | None = None,
    calibration_prompts: str | Path | None = None,
    calibration_size: int | None = None,
    calibration_seed: int | None = None,
    calibration_height: int | None = None,
    calibration_width: int | None = None,
    calibration_steps: int | None = None,
    calibration_budget: float = 4.0,
    components: str | Sequence[str] | None = None,
    component_precision: str | Sequence[str] | Mapping[str, str] | None = None,
    dtype: str | None = None,
    batch_range: str | tuple[int, int] | None = None,
    height_range: str | tuple[int, int] | None = None,
    width_range: str | tuple[int, int] | None = None,
    context_parallel: int | None = None,
    cfg_parallel: bool | None = None,
    revision: str | None = None,
    weight_variant: str | None = None,
    pipeline_config: str | Path | None = None,
    lora: "GivenLora | Sequence[GivenLora] | None" = None,
    swap_lora: bool | None = None,
    controlnet: str | Path | Sequence[str | Path] | None = None,
    ip_adapter: str | Path | None = None,
    image_encoder: str | Path | None = None,
    modelopt_checkpoint: str | Path | None = None,
    allow_pickle: bool = False,
    trust_remote_code: bool = False,
    offload: bool = False,
    target: str | None = None,
    compiler: str = "auto",
    optimization_level: int = 3,
    timing_cache: str | Path | None = None,
    weight_streaming: bool = False,
    version_compatible: bool = False,
    hardware_compatible: str | None = None,
    force: bool = False,
    **sampling: Any,
) -> Path:
    """Build or update a bundle, and return its folder.

    `model` is a Hub id, a folder, a single-file checkpoint, or a pipeline or Model, which is left as it was.
    """
    from trtcmp._build.start import start_build

    return start_build(completed(OPTIONS["build"], locals()))


def compare(
    bundle: str | Path,
    out: str | Path | None = None,
    *,
    prompt: str | Sequence[str] | None = None,
    prompts: str | Path | None = None,
    samples: int | None = None,
    seed: int = 0,
    reference: str | None = None,
    candidate: str | Sequence[str] | None = None,
    lora: "GivenLora | Sequence[GivenLora] | None" = None,
    model: Any = None,
    trust_remote_code: bool | None = None,
    allow_pickle: bool | None = None,
    runtime: str = AUTO,
    loop: str = "auto",
    cfg_parallel: bool = False,
    offload: bool = False,
    gate: str = "auto",
    min_psnr: float | None = None,
    max_mae: float | None = None,
    min_cosine: float | None = None,
    max_relative_l2: float | None = None,
    min_worst_psnr: float | None = None,
    min_ssim: float | None = None,
    max_lpips: float | None = None,
    max_dinov2: float | None = None,
    max_latency_ratio: float | None = None,
    max_memory_ratio: float | None = None,
    require: str | Sequence[str] | None = None,
    views: int = 1,
    perceptual: str | Sequence[str] | None = None,
    noise_floor: bool = False,
    layers: bool = False,
    layers_budget: float | None = None,
    warmup_runs: int = 2,
    measure_runs: int = 10,
    baseline: str | Path | None = None,
    tolerance: float | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    **sampling: Any,
) -> "Report":
    """Run a bundle's variants against its reference, write the run, and return its report.

    The report has the fields of report.json as attributes. A failed gate raises nothing: see `verdict`.
    """
    options = dict(locals())
    from trtcmp._compare.run_folder import run_folder, withdraw_verdict
    from trtcmp._compare.start import start_comparison
    from trtcmp._runner.launching import on_ranks

    withdraw_verdict(run_folder(bundle, out))
    given = completed(OPTIONS["compare"], options)
    return on_ranks(given, lambda: start_comparison(given))


def tune(
    bundle: str | Path,
    variant: str,
    *,
    min_psnr: float | None = None,
    min_quantized: float | None = None,
    computed_steps: int | None = None,
    skip_steps: bool = False,
    name: str | None = None,
    out: str | Path | None = None,
    prompts: str | Path | None = None,
    rank_samples: int = 2,
    fit_samples: int = 8,
    search_samples: int = 8,
    confirm_samples: int = 16,
    groups: int = 100,
    model: Any = None,
    trust_remote_code: bool | None = None,
    allow_pickle: bool | None = None,
    runtime: str = AUTO,
    offload: bool = False,
    **sampling: Any,
) -> "Tuning | SkipTuning":
    """Add a variant with some of `variant`'s layers back in more bits, or some of its steps skipped.

    Returns what tune.json holds. A target that cannot be reached raises nothing: see `verdict`.
    """
    options = dict(locals())
    from trtcmp._runner.launching import on_ranks
    from trtcmp._tune.request import Request

    def search() -> "Tuning | SkipTuning":
        asked = Request(**options)
        if asked.skipping:
            from trtcmp._tune.skipping.search import run_skipping

            return run_skipping(asked)
        from trtcmp._tune.tune import run_tuning

        return run_tuning(asked)

    return on_ranks(SimpleNamespace(bundle=bundle), search)


def load(
    bundle: str | Path,
    variant: str | None = None,
    *,
    model: Any = None,
    trust_remote_code: bool | None = None,
    allow_pickle: bool | None = None,
    runtime: str | None = None,
    loop: str = "auto",
    offload: bool = False,
    **sampling: Any,
) -> Any:
    """A diffusers pipeline that runs on one variant's engines: by default fp8's, or the only quantized one's.

    Its calls default to the bundle's sampling, under `sampling`. `model` is the source's new place, or a
    pipeline, which is itself put on the engines until `.trtcmp.close()`.
    """
    from trtcmp._deploy.choices import serving_spec

    spec = serving_spec(SimpleNamespace(**locals()), alone=True, pictures_later=True)
    from trtcmp._deploy.loaded import load_on_engines

    return load_on_engines(spec)


def generate(
    bundle: str | Path,
    out: str | Path,
    *,
    variant: str | None = None,
    prompt: str | Sequence[str] | None = None,
    prompts: str | Path | None = None,
    samples: int | None = None,
    seed: int = 0,
    lora: "GivenLora | Sequence[GivenLora] | None" = None,
    model: Any = None,
    trust_remote_code: bool | None = None,
    allow_pickle: bool | None = None,
    runtime: str | None = None,
    loop: str = "auto",
    cfg_parallel: bool = False,
    offload: bool = False,
    force: bool = False,
    **sampling: Any,
) -> "Generation":
    """Write one variant's images or videos into `out`, and return what generation.json holds."""
    given = completed(OPTIONS["generate"], locals())
    from trtcmp._deploy.generation import generate_files
    from trtcmp._runner.launching import on_ranks

    return on_ranks(given, lambda: generate_files(given))


def pack(
    bundle: str | Path,
    out: str | Path,
    *,
    variant: str | Sequence[str] | None = None,
    target: str | None = None,
    slim: bool = False,
    self_contained: bool = True,
    with_build_inputs: bool = False,
    model: Any = None,
    trust_remote_code: bool | None = None,
    allow_pickle: bool | None = None,
) -> Path:
    """Copy a bundle for shipping, and return the copy's folder."""
    from trtcmp._deploy.pack import pack_bundle

    return pack_bundle(completed(OPTIONS["pack"], locals()))
