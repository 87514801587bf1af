"""The functions that `import trtcmp` offers. Each takes the options of its config in _inputs/commands.py."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from trtcmp._config.base import Config
from trtcmp._config.commands import (
    BuildConfig,
    CompareConfig,
    GenerateConfig,
    LoadConfig,
    PackConfig,
    TuneConfig,
)
from trtcmp._config.options import Option, Text

if TYPE_CHECKING:
    from trtcmp._core.metrics.schema import Report
    from trtcmp._leaves.deployment.generation import Generation
    from trtcmp._leaves.tuning.report import Tuning
    from trtcmp._leaves.tuning.step_report import SkipTuning

_Function = TypeVar("_Function", bound=Callable[..., object])

_PYTHON_TYPES = {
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
        signature = inspect.signature(function)
        *named, rest = signature.parameters.values()
        others = [
            o
            for o in config.options()
            if o.name not in signature.parameters and o not in config.sampling_options
        ]
        sampling = [rest.replace(name="sampling")] if config.sampling_options else []
        vars(function)["__signature__"] = signature.replace(
            parameters=[*named, *map(_keyword, others), *sampling]
        )
        return function

    return decorate


def _keyword(option: Option) -> inspect.Parameter:
    kind = _PYTHON_TYPES.get(option.kind) if isinstance(option.kind, Text) else None
    kind = "object" if option.name == "model" else kind or option.value_type.__name__
    kind += f" | Sequence[{kind}]" * option.many + " | Mapping[str, str]" * (option.kind is Text.PAIR)
    default = None if option.variable or option.default == () else option.default
    kind += " | None" * (default is None and kind != "object")
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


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
def tune(bundle: "str | Path", variant: str, **options: object) -> "Tuning | SkipTuning":
    """Add a variant with some of `variant`'s layers back in more bits, or some of its steps skipped.

    Returns what tune.json holds. A target that cannot be reached raises nothing: see `verdict`.
    """
    config = TuneConfig.read(bundle=bundle, variant=variant, **options)
    from trtcmp._leaves.ranks.launching import on_ranks
    from trtcmp._leaves.tuning.start import start_tuning

    return on_ranks(start_tuning, config)


@_takes(LoadConfig)
def load(bundle: "str | Path", variant: str | None = None, **options: object) -> "Any":
    """A diffusers pipeline that runs on one variant's engines: by default fp8's, or the only quantized one's.

    Its calls default to the bundle's sampling, under `sampling`. `model` is the source's new place, or a
    pipeline, which is itself put on the engines until `.trtcmp.close()`.
    """
    config = LoadConfig.read(bundle=bundle, variant=variant, **options)
    from trtcmp._leaves.deployment.choices import serving_config

    spec = serving_config(config)
    from trtcmp._leaves.deployment.loaded import load_on_engines

    return load_on_engines(spec)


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
