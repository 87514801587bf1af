"""From the options of `build` to the bundle's folder. Bad ones are refused before a model is fetched."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trtcmp._build.build import build_bundle
from trtcmp._build.prequantized import adopt
from trtcmp._build.request import Options, check_gpu, wanted_variants
from trtcmp._bundle.manifest import Source
from trtcmp._compiler.plans import timing_cache_for
from trtcmp._compiler.targets import Toolchain, choose_toolchain, default_target
from trtcmp._core import processes
from trtcmp._core.console import announced
from trtcmp._core.files import cache_dir, remembered_sha256, require_writable
from trtcmp._core.records import require_finite
from trtcmp._inputs.options import listed, picked
from trtcmp._sources.modelopt_files import may_be_quantized, with_checkpoint
from trtcmp._sources.source import resolve
from trtcmp._sources.trust import remember_permissions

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


def start_build(given: SimpleNamespace) -> Path:
    options = Options(**vars(given))
    require_finite(options.sampling, "A bundle's sampling")
    toolchain, cache = compiling(given, listed(options.precision))
    deferred = may_be_quantized(given.model, given.modelopt_checkpoint)
    wanted = None if deferred else wanted_variants(options, toolchain)
    check_gpu()
    cache_dir("calibration", to_write=True)
    require_writable(Path(given.out or "engines").expanduser(), "--out")
    source = _found(given)
    pipeline = given.model if source.kind == "object" else None
    if wanted is None:
        source = with_checkpoint(source, given.modelopt_checkpoint)
        options = adopt(source, pipeline, options)
        toolchain, cache = compiling(given, listed(options.precision))
        wanted = wanted_variants(options, toolchain)
    called = Path(source.model or source.pipeline_class)
    folder = Path(
        given.out or f"engines/{called.stem if source.kind == 'file' else called.name}"
    ).expanduser()
    bundle = build_bundle(source, pipeline, folder, options, wanted, toolchain, cache, given.force)
    remember_permissions(source)
    return bundle.root


def _found(given: SimpleNamespace) -> Source:
    """Large files are checked by their headers before they are hashed. Loading checks the others."""
    find = partial(resolve, given.model, config=given.pipeline_config, **picked(given, _SOURCE))
    unread: list[int] = []

    def put_off(path: Path) -> str:
        if not (known := remembered_sha256(path.stat())):
            unread.append(path.stat().st_size)
        return known or ""

    draft = find(hashed=put_off)
    if sum(unread) > _QUICKLY_HASHED_BYTES:
        with announced(doing := f"Checking {draft.model}"), processes.child(_loading) as call:
            call(doing, "check_files", draft)
    return find() if unread else draft


def _loading() -> Any:
    from trtcmp._sources import loading

    return loading


def compiling(given: SimpleNamespace, precisions: list[str]) -> tuple[Toolchain, Path | None]:
    target = given.target or default_target(precisions)
    chosen = choose_toolchain(target, given.compiler, given.optimization_level, given.weight_streaming)
    chosen = chosen.portable(given.version_compatible, given.hardware_compatible)
    if given.timing_cache:
        require_writable(Path(given.timing_cache).expanduser().parent, "--timing-cache")
    return chosen, timing_cache_for(chosen, given.timing_cache)
