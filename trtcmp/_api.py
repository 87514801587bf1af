"""The functions that `import trtcmp` offers. Each takes the options of its config in _config/commands.py."""

from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from trtcmp._config.base import Config
from trtcmp._config.commands import (
    BuildConfig,
    CompareConfig,
    GenerateConfig,
    InspectConfig,
    LoadConfig,
    PackConfig,
    ScoreConfig,
    TuneConfig,
    VerifyConfig,
)
from trtcmp._config.options import Option, Text

if TYPE_CHECKING:
    from trtcmp._core.metrics.schema import Report
    from trtcmp._leaves.deployment.generation import Generation
    from trtcmp._leaves.deployment.verify import Verification
    from trtcmp._leaves.inspection.inspection import Inspection
    from trtcmp._leaves.score import Score
    from trtcmp._leaves.tuning.report import Tuning

_Function = TypeVar("_Function", bound=Callable[..., object])

_PYTHON_TYPES: dict[type | Text, str] = {
    Text.PATH: "str | Path",
    Text.SOURCE: "str | Path",
    Text.LORA: "GivenLora",
    Text.RECIPE: "str | Path | Mapping[str, object]",
    Text.RANGE: "str | tuple[int, int]",
}


def _takes(config: type[Config]) -> Callable[[_Function], _Function]:
    """Show the config's options as the keywords of a function, in place of its `**options`.

    Editors and type checkers read the same from _signatures.pyi, which docs/make_commands.py writes.
    """

    def decorate(function: _Function) -> _Function:
        signature = Signature.from_callable(function)
        *named, rest = signature.parameters.values()
        others = [
            option
            for option in config.options()
            if option.name not in (*signature.parameters, "as_json") and option not in config.sampling_options
        ]
        sampling = [rest.replace(name="sampling")] if config.sampling_options else []
        vars(function)["__signature__"] = signature.replace(
            parameters=[*named, *map(_keyword, others), *sampling]
        )
        return function

    return decorate


def _keyword(option: Option) -> Parameter:
    """Return the option as a keyword parameter, annotated with all that a Python caller may pass."""
    default = None if option.variable or option.default == () else option.default
    types = [_PYTHON_TYPES.get(option.kind, option.value_type.__name__)]
    if option.many:
        types.append(f"Sequence[{types[0]}]")
    if option.kind is Text.PAIR:
        types.append("Mapping[str, str]")
    if default is None:
        types.append("None")
    annotation = "object" if option.name == "model" else " | ".join(types)
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


@_takes(BuildConfig)
def build(model: object, out: "str | Path | None" = None, **options: object) -> "Path":
    """Build or update a bundle, and return its folder.

    `model` is a Hub id, a folder, a single-file checkpoint, or a pipeline or Model, which is left as it was.
    """
    config = BuildConfig.read(model=model, out=out, **options)
    from trtcmp._build.start import start_build

    return start_build(config)


@_takes(CompareConfig)
def compare(bundle: "str | Path", out: "str | Path | None" = None, **options: object) -> "Report":
    """Run a bundle's variants against its reference, write the run, and return its report.

    The report has the fields of report.json as attributes. A failed gate raises nothing: see `verdict`.
    """
    from trtcmp._compare.run_folder import run_folder, withdraw_verdict
    from trtcmp._compare.start import start_comparison
    from trtcmp._leaves.ranks.launching import on_ranks

    folders = CompareConfig.read(bundle=bundle, out=out)
    withdraw_verdict(run_folder(folders.bundle, folders.out))  # before another option can be refused
    return on_ranks(start_comparison, CompareConfig.read(bundle=bundle, out=out, **options))


@_takes(TuneConfig)
def tune(bundle: "str | Path", variant: str | None = None, **options: object) -> "Tuning":
    """Find the fastest precision, layers and steps that pass a gate, and add them as the default variant.

    With `variant`, search only that one's layers, or only its steps, and leave the default as it is.
    Returns what tune.json holds. A target that cannot be reached raises nothing: see `verdict`.
    """
    config = TuneConfig.read(bundle=bundle, variant=variant, **options)
    from trtcmp._leaves.ranks.launching import on_ranks
    from trtcmp._leaves.tuning.start import start_tuning

    return on_ranks(start_tuning, config)


@_takes(LoadConfig)
def load(bundle: "str | Path", variant: str | None = None, **options: object) -> "Any":
    """Return a diffusers pipeline that runs on one variant's engines.

    The default variant is fp8, or else the only quantized one. Calls default to the bundle's sampling
    options, which `sampling` overrides. `model` says where the source model is if it has moved. It may also
    be a loaded pipeline, which then runs on the engines itself until `.trtcmp.close()`.
    """
    config = LoadConfig.read(bundle=bundle, variant=variant, **options)
    from trtcmp._leaves.deployment.choices import serving_config

    run_config = serving_config(config)
    from trtcmp._leaves.deployment.loaded import load_on_engines

    return load_on_engines(run_config)


@_takes(GenerateConfig)
def generate(bundle: "str | Path", out: "str | Path", **options: object) -> "Generation":
    """Write one variant's images or videos into `out`, and return what generation.json holds."""
    config = GenerateConfig.read(bundle=bundle, out=out, **options)
    from trtcmp._leaves.deployment.generation import generate_files
    from trtcmp._leaves.ranks.launching import on_ranks

    return on_ranks(generate_files, config)


@_takes(PackConfig)
def pack(bundle: "str | Path", out: "str | Path", **options: object) -> "Path":
    """Copy a bundle for shipping, and return the copy's folder."""
    config = PackConfig.read(bundle=bundle, out=out, **options)
    from trtcmp._leaves.deployment.pack import pack_bundle

    return pack_bundle(config)


@_takes(VerifyConfig)
def verify(deployed: "str | Path", **options: object) -> "Verification":
    """Check that deployed files are intact, and that they are the ones that passed the runs in `report`.

    A failed check raises nothing: see `verdict`, and `quality_checked` for whether a real gate was passed.
    """
    config = VerifyConfig.read(deployed=deployed, **options)
    from trtcmp._leaves.deployment.verify import verify

    return verify(config)


@_takes(ScoreConfig)
def score(reference: "str | Path", candidate: "str | Path", **options: object) -> "Score":
    """Judge images or videos against reference ones, and return what `score --json` prints."""
    config = ScoreConfig.read(reference=reference, candidate=candidate, **options)
    from trtcmp._leaves.score import start_scoring

    return start_scoring(config)


@_takes(InspectConfig)
def inspect(bundle: "str | Path", **options: object) -> "Inspection":
    """Describe what each variant quantizes and how it compiled, and return what `inspect --json` prints."""
    config = InspectConfig.read(bundle=bundle, **options)
    from trtcmp._leaves.inspection.start import start_inspection

    return start_inspection(config)
