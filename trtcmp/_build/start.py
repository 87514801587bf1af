"""From the options of `build` to the bundle's folder. Bad ones are refused before a model is fetched."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trtcmp._build.build import build_bundle
from trtcmp._build.prequantized import adopt
from trtcmp._build.request import Options, check_gpu, variant_configs
from trtcmp._bundle.manifest import ModelRef
from trtcmp._config.commands import BuildConfig, CompilerOptions
from trtcmp._core.compiler.plans import timing_cache_for
from trtcmp._core.compiler.targets import Toolchain, choose_toolchain, default_target
from trtcmp._core.loaders.modelopt_files import may_be_quantized, with_checkpoint
from trtcmp._core.loaders.source import resolve
from trtcmp._core.loaders.trust import remember_permissions
from trtcmp._util import stages
from trtcmp._util.console import announced
from trtcmp._util.files import cache_dir, remembered_sha256, require_writable

_SOURCE = (
    "revision",
    "weight_variant",
    "lora",
    "controlnet",
    "ip_adapter",
    "image_encoder",
    "allow_pickle",
    "trust_remote_code",
)
_QUICKLY_HASHED_BYTES = 1 << 30


def start_build(config: BuildConfig) -> Path:
    options = Options.model_construct(**dict(config))
    toolchain, cache = compiling(config, options.precision or ())
    deferred = may_be_quantized(config.model, config.modelopt_checkpoint)
    wanted = None if deferred else variant_configs(options, toolchain)
    check_gpu()
    cache_dir("calibration", to_write=True)
    require_writable(Path(config.out or "engines").expanduser(), "--out")
    source = _found(config)
    pipeline = config.model if source.kind == "object" else None
    if wanted is None:
        source = with_checkpoint(source, config.modelopt_checkpoint)
        options = adopt(source, pipeline, options)
        toolchain, cache = compiling(config, options.precision or ())
        wanted = variant_configs(options, toolchain)
    called = Path(source.model or source.pipeline_class)
    folder = Path(
        config.out or f"engines/{called.stem if source.kind == 'file' else called.name}"
    ).expanduser()
    bundle = build_bundle(source, pipeline, folder, options, wanted, toolchain, cache, config.force)
    remember_permissions(source)
    return bundle.root


def _found(config: BuildConfig) -> ModelRef:
    """Large files are checked by their headers before they are hashed. Loading checks the others."""
    find = partial(
        resolve,
        config.model,
        config=config.pipeline_config,
        **{name: getattr(config, name) for name in _SOURCE},
    )
    unread: list[int] = []

    def put_off(path: Path) -> str:
        if not (known := remembered_sha256(path.stat())):
            unread.append(path.stat().st_size)
        return known or ""

    draft = find(hashed=put_off)
    if sum(unread) > _QUICKLY_HASHED_BYTES:
        with announced(doing := f"Checking {draft.model}"), stages.child(_loading) as call:
            call(doing, "check_files", draft)
    return find() if unread else draft


def _loading() -> Any:
    from trtcmp._core.loaders import loading

    return loading


def compiling(config: CompilerOptions, precisions: Sequence[str]) -> tuple[Toolchain, Path | None]:
    target = config.target or default_target(precisions)
    chosen = choose_toolchain(target, config.compiler, config.optimization_level, config.weight_streaming)
    chosen = chosen.portable(config.version_compatible, config.hardware_compatible)
    if config.timing_cache:
        require_writable(Path(config.timing_cache).expanduser().parent, "--timing-cache")
    return chosen, timing_cache_for(chosen, config.timing_cache)
