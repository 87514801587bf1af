"""Starts `trtcmp build`. Bad options are refused before a model is fetched."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from trtcmp._build.build import build_bundle
from trtcmp._build.prequantized import adopt
from trtcmp._build.request import check_gpu, variant_configs
from trtcmp._build.stages import CALIBRATE
from trtcmp._bundle.model_ref import ModelRef
from trtcmp._config.commands import BuildConfig, CompilerOptions
from trtcmp._core.compiler.plans import timing_cache_for
from trtcmp._core.compiler.targets import Toolchain, choose_toolchain, default_target
from trtcmp._core.loaders.modelopt_files import may_be_quantized, with_checkpoint
from trtcmp._core.loaders.source import resolve
from trtcmp._core.loaders.trust import remember_permissions
from trtcmp._util.console import announced
from trtcmp._util.files import cache_dir, remembered_sha256, require_writable
from trtcmp._util.worker import Worker, in_worker

if TYPE_CHECKING:
    from trtcmp._core.loaders import loading
else:
    loading = in_worker(import_module, "trtcmp._core.loaders.loading")

_SOURCE_OPTIONS = (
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
    """Run `trtcmp build`, and return the bundle's folder."""
    toolchain, timing_cache = toolchain_for(config, config.precision or ())
    # Where ModelOpt may have quantized the model, the variants are known only once it has been read.
    deferred = may_be_quantized(config.model, config.modelopt_checkpoint)
    variants = None if deferred else variant_configs(config, toolchain)
    check_gpu()
    cache_dir(CALIBRATE.name, to_write=True)
    require_writable(Path(config.out or "engines").expanduser(), "--out")
    source, quantizers = _find_model(config), None
    if variants is None:
        source = with_checkpoint(source, config.modelopt_checkpoint)
        config, quantizers = adopt(source, config)
        toolchain, timing_cache = toolchain_for(config, config.precision or ())
        variants = variant_configs(config, toolchain, prequantized=bool(quantizers))
    name = Path(source.model or source.pipeline_class)
    folder = Path(config.out or f"engines/{name.stem if source.kind == 'file' else name.name}").expanduser()
    bundle = build_bundle(config, source, folder, variants, toolchain, timing_cache, quantizers)
    remember_permissions(source)
    if any(variant.has_stale_schedule for variant in bundle.manifest.variants.values()):
        from trtcmp._leaves.tuning.start import refit_stale_schedules

        refit_stale_schedules(bundle, config)
    return bundle.root


def _find_model(config: BuildConfig) -> ModelRef:
    """Resolve the model. Large files are checked by their headers first, since hashing them takes long."""
    find = partial(
        resolve,
        config.model,
        config=config.pipeline_config,
        **{name: getattr(config, name) for name in _SOURCE_OPTIONS},
    )
    unhashed_sizes: list[int] = []

    def postpone_hash(path: Path) -> str:
        if not (known := remembered_sha256(path.stat())):
            unhashed_sizes.append(path.stat().st_size)
        return known or ""

    draft = find(hash_file=postpone_hash)
    if sum(unhashed_sizes) > _QUICKLY_HASHED_BYTES:
        with announced(title := f"Checking {draft.model}"), Worker() as worker:
            worker.call(title, loading.check_files, draft)
    return find() if unhashed_sizes else draft


def toolchain_for(config: CompilerOptions, precisions: Sequence[str]) -> tuple[Toolchain, Path | None]:
    """Choose the toolchain and the timing cache for a build of these precisions."""
    target = config.target or default_target(precisions)
    toolchain = choose_toolchain(target, config.compiler, config.optimization_level, config.weight_streaming)
    toolchain = toolchain.portable(config.version_compatible, config.hardware_compatible)
    if config.timing_cache:
        require_writable(Path(config.timing_cache).expanduser().parent, "--timing-cache")
    return toolchain, timing_cache_for(toolchain, config.timing_cache)
