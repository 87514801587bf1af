"""Completes a build's options from the bundle that it builds into.

An option that a build does not name keeps the bundle's value, unless --reset names it.
"""

from collections.abc import Mapping
from pathlib import Path

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import WITHHELD, ExportConfig, Manifest
from trtcmp._bundle.model_ref import ModelRef
from trtcmp._config.commands import RANGE_OPTIONS, RESET_ALL, BuildConfig
from trtcmp._config.options import flag
from trtcmp._config.sampling import Sampling
from trtcmp._core.loaders.hub import local_path
from trtcmp._core.loaders.lora_files import as_argument
from trtcmp._util.console import say
from trtcmp._util.errors import InputError, choose

# These say how one build runs, and not what it makes.
_NEVER_KEPT = (
    "model",
    "out",
    "name",
    "reset",
    "force",
    "trust_remote_code",
    "allow_pickle",
    "offload",
    "timing_cache",
    "io",
)
# --reset removes the variants that these options made, but only if it names them.
FOREIGN_OPTIONS = ("onnx", "plan")
_FLAGS = {option.name: option.flag for option in BuildConfig.options()}


def with_checked_reset(config: BuildConfig) -> BuildConfig:
    """Return the config with the Python names of the options in `reset`, however they were spelt."""
    names = {
        spelling.removeprefix("--"): name
        for name, option_flag in _FLAGS.items()
        for spelling in (flag(name), option_flag)
    }
    reset: set[str] = set()
    for text in config.reset:
        spelling = choose("option for --reset:", text.lstrip("-").replace("_", "-"), [RESET_ALL, *names])
        if names.get(spelling) in _NEVER_KEPT:
            raise InputError(f"--reset {spelling} would have no effect: a bundle never keeps --{spelling}.")
        reset |= (
            _FLAGS.keys() - {*_NEVER_KEPT, *FOREIGN_OPTIONS} if spelling == RESET_ALL else {names[spelling]}
        )
    return config.with_(reset=tuple(sorted(reset)))


def is_named(config: BuildConfig, name: str) -> bool:
    """Return whether the user gave an option, even at its default value."""
    return name in config.model_fields_set or config.sampling.get(name) is not None


def keeps(config: BuildConfig, name: str) -> bool:
    """Return whether an option takes the bundle's value."""
    return not is_named(config, name) and name not in config.reset


def completed(config: BuildConfig, stored: Mapping[str, object], owner: str | None) -> BuildConfig:
    """Give the options that are kept their `stored` values. With an `owner`, tell the user which they are."""
    kept = {name: value for name, value in stored.items() if value is not None and keeps(config, name)}
    if owner:
        announce(owner, [name for name, value in kept.items() if value and value != getattr(config, name)])
    return config.with_(**kept)


def announce(owner: str, names: list[str]) -> None:
    if names:
        flags = ", ".join(_FLAGS[name] for name in names)
        say(f"Keeping {owner}'s {flags} (--reset OPTION clears one)")


def refuse_pack(bundle: Bundle, config: BuildConfig) -> None:
    """Refuse to build into a pack without --force, or without the images that the pack has left out."""
    if not bundle.manifest.is_pack:
        return
    if not config.force:
        raise InputError(
            f"{bundle.root} is a pack, and a build would replace the files that were shipped. Give --out the "
            "bundle that it was packed from, or a new folder. To turn the pack into a bundle, add --force."
        )
    for name in bundle.manifest.packed.withheld_pictures:
        if name in _FLAGS and keeps(config, name):
            raise withheld_error(name)


def withheld_error(name: str) -> InputError:
    """Return the error for an option that cannot be kept, since a pack does not hold its value."""
    return InputError(
        f"This bundle was packed without its {_FLAGS[name]}. Give that option again, clear it with "
        f"--reset {_FLAGS[name].removeprefix('--')}, or use the bundle that it was packed from."
    )


def with_model_options(config: BuildConfig, source: ModelRef) -> BuildConfig:
    """Keep the options that say how the bundle's model is loaded, and what is added to it.

    A pipeline that is loaded already is taken as it is.
    """
    if not isinstance(config.model, str | Path):
        return config
    path, adapter, encoder = local_path(config.model), source.ip_adapter, source.image_encoder
    stored: dict[str, str | tuple[str, ...] | None] = {
        "lora": tuple(map(as_argument, source.loras)),
        "controlnet": tuple(str(net.model) for net in source.controlnets.values()),
        "ip_adapter": adapter.model if adapter else None,
        "modelopt_checkpoint": source.modelopt_checkpoint,
    }
    if str(config.model) == source.model:  # a commit belongs to one repository
        stored["revision"] = source.revision
    if path and path.is_file() and path.suffix != ".json":
        stored["pipeline_config"] = source.config.model if source.config else None
    if ("pipeline_config" in stored) == (source.kind == "file"):
        stored["weight_variant"] = source.weight_variant
    if adapter and encoder and (keeps(config, "ip_adapter") or config.ip_adapter):
        beside_adapter = Path(str(encoder.model)) == Path(str(adapter.model)).with_name("image_encoder")
        stored["image_encoder"] = None if beside_adapter else encoder.model
    for name, value in stored.items():
        if WITHHELD in str(value) and keeps(config, name):
            raise withheld_error(name)
    return completed(config, stored, "the bundle")


def kept_sampling(config: BuildConfig, previous: Manifest, source: ModelRef) -> Sampling:
    """Return the bundle's sampling, without the options that are reset and those that depend on them."""
    cleared = set(config.reset)
    if "scheduler" in cleared and previous.sampling.scheduler:
        cleared.add("scheduler_args")
    if previous.source.controlnets and not source.controlnets:
        cleared.add("control_image")
    if previous.source.ip_adapter and not source.ip_adapter:
        cleared |= {"ip_adapter_image", "ip_adapter_scale"}
    values = previous.sampling.model_dump(exclude=cleared, exclude_defaults=True)
    announce("the bundle", [name for name in values if not is_named(config, name)])
    return Sampling(**values)


def kept_layout(config: BuildConfig, previous: Manifest) -> ExportConfig:
    """Return the bundle's export config, without the options that are reset.

    A component's precision goes when the component does.
    """
    layout = ExportConfig(**previous.layout.model_dump(exclude=set(config.reset)))
    components = {name.lower() for name in config.components or ()}
    denoisers = {name for name, info in previous.recorded.items() if info.role == "denoiser"}
    precisions = {} if "component_precision" in config.reset else layout.precisions
    if not keeps(config, "components") and "all" not in components:
        precisions = {name: value for name, value in precisions.items() if name in components | denoisers}
    ranges = {name: ends for name, ends in layout.ranges.items() if RANGE_OPTIONS[name] not in config.reset}
    return layout.with_(precisions=precisions, ranges=ranges)
