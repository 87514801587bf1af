"""Starts `trtcmp build`. Bad options are refused before a model is fetched."""

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from trtcmp._build.build import build_bundle
from trtcmp._build.kept import keeps, refuse_pack, with_checked_reset, with_model_options
from trtcmp._build.prequantized import adopt
from trtcmp._build.request import check_gpu, variant_name
from trtcmp._build.stages import CALIBRATE
from trtcmp._build.toolchains import kept_toolchain, plans_of
from trtcmp._build.variants import variant_configs
from trtcmp._bundle.bundle import JOURNAL, MANIFEST, WORK, Bundle, open_bundle
from trtcmp._bundle.model_ref import ModelRef
from trtcmp._bundle.update import Update, updating
from trtcmp._config.commands import BuildConfig
from trtcmp._core.loaders.hub import local_path
from trtcmp._core.loaders.model_files import INDEX
from trtcmp._core.loaders.modelopt_files import may_be_quantized, with_checkpoint
from trtcmp._core.loaders.source import resolve
from trtcmp._core.loaders.trust import remember_permissions
from trtcmp._leaves.foreign.files import open_files
from trtcmp._util.console import announced
from trtcmp._util.files import cache_dir, remembered_sha256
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
    config = with_checked_reset(config)
    folder = Path(config.out or Path("engines", _model_name(config.model))).expanduser()
    if (folder / MANIFEST).is_file() and not (folder / WORK / JOURNAL).exists():
        refuse_pack(open_bundle(folder), config)  # before the lock's file is put into it
    with updating(folder, config.force, is_build=True) as update:
        bundle = _build(config, update)
    if any(variant.has_stale_schedule for variant in bundle.manifest.variants.values()):
        from trtcmp._leaves.tuning.start import refit_stale_schedules

        refit_stale_schedules(bundle, config)
    return bundle.root


def _build(config: BuildConfig, update: Update) -> Bundle:
    """Complete the options from the bundle, check them, find the model, and build."""
    previous, plans = update.previous, []
    if previous:
        config = with_model_options(config, previous.manifest.source)
        # A slim pack's reference may have no plans.
        plans = next(filter(None, map(plans_of, previous.manifest.variants.values())), [])
    toolchain, timing_cache = kept_toolchain(config, plans, "the bundle")
    # Where ModelOpt may have quantized the model, the variants are known only once it has been read.
    deferred = may_be_quantized(config.model, config.modelopt_checkpoint)
    variants = None if deferred else variant_configs(config, toolchain, previous)
    check_gpu()
    given = {variant_name(str(config.name)): files} if (files := open_files(config, toolchain)) else {}
    cache_dir(CALIBRATE.name, to_write=True)
    source, quantizers = _find_model(config), None
    if variants is None:
        source = with_checkpoint(source, config.modelopt_checkpoint)
        adopted, quantizers = adopt(source, config)
        same_model = previous is not None and previous.manifest.source.digest == source.digest
        # With the same model, the bundle's variants stay the ones that it has.
        config = adopted.with_(precision=None) if same_model and keeps(config, "precision") else adopted
        toolchain, timing_cache = kept_toolchain(config, plans)
        variants = variant_configs(config, toolchain, previous, prequantized=bool(quantizers))
    bundle = build_bundle(config, source, update, variants, given, toolchain, timing_cache, quantizers)
    remember_permissions(source)
    return bundle


def _model_name(model: object) -> str:
    """Return the name of a model's folder, file or repository, or the class of one that is loaded."""
    if not isinstance(model, str | Path):
        from trtcmp._core.loaders.objects import class_name_of

        return class_name_of(model)
    path = local_path(model)
    if path and path.is_file():
        return path.parent.name if path.name == INDEX else path.stem
    return Path(path or model).name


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
