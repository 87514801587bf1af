"""Decides which variants a build makes, and with what recipe, split and parent."""

from collections.abc import Sequence
from dataclasses import replace

from trtcmp._build.kept import completed, is_named, keeps
from trtcmp._build.request import CALIBRATION_OPTIONS, UNQUANTIZED, VariantConfig, variant_name
from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import REFERENCE, Derivation, RecipeOptions, Variant
from trtcmp._config.commands import BuildConfig
from trtcmp._config.options import flag
from trtcmp._config.precisions import FP8, INT8, PRECISIONS
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.quantization.recipes import Recipe, adapt_recipe, check_recipe, load_recipe
from trtcmp._util.console import say
from trtcmp._util.errors import InputError, choose

_SPLIT = "split"  # the default name of a variant that is split but not quantized
_INHERITED = ("recipe", *CALIBRATION_OPTIONS)  # a child takes these from its parent, with the precision
_VARIANT_OPTIONS = (*_INHERITED, "ignored_layers", "context_parallel", "tensor_parallel")


def covers_every_variant(config: BuildConfig) -> bool:
    """Return whether a build is of the whole bundle, since it picks no variants by precision or by name."""
    return config.precision is None and config.name is None


def variant_configs(
    config: BuildConfig, toolchain: Toolchain, bundle: Bundle | None, *, prequantized: bool = False
) -> dict[str, VariantConfig]:
    """Return the variants that a build's options apply to, by name. `bundle` is the one that it builds into.

    A variant that exists keeps the options that the build does not name. A new one starts from the defaults.
    """
    existing = bundle.manifest.variants if bundle else {}
    name = None if config.name is None else variant_name(config.name)
    old = existing.get(name or "")
    if config.onnx or config.plan or config.io:
        _check_foreign_options(config)
        return {}
    if old and old.is_foreign and not old.skipping and config.precision is None and config.parent is None:
        if named := [flag(option) for option in _VARIANT_OPTIONS if is_named(config, option)]:
            raise InputError(f"{named[0]} would have no effect: another tool built {name}. Leave it out.")
        return {}
    existing = {other: variant for other, variant in existing.items() if not variant.is_foreign}
    old = existing.get(name or "") or (old if old and old.skipping else None)
    if old and old.skipping and config.precision is None and config.parent is None:
        raise InputError(
            f"{name} skips steps, so only `tune` makes it. A build with no --name brings it up to date."
        )
    if old and not old.skipping and (parent := _kept_parent(config, str(name), old)):
        config = config.with_(parent=parent, precision=None)
    if config.parent is not None:
        return _child_config(config, config.parent, toolchain, bundle)

    precisions = _precisions(config, toolchain, existing, old)
    if not precisions and (config.recipe or config.ignored_layers):
        raise InputError(
            "--recipe and --ignored-layers would have no effect with --precision none. "
            "Give --precision fp8 or int8."
        )
    names = {precision: precision for precision in precisions}
    split = old or existing.get(_SPLIT)
    was_split = split is not None and split.precision not in PRECISIONS and not split.skipping
    is_split = max(config.context_parallel or 1, config.tensor_parallel or 1) > 1
    if not names and ((was_split and "precision" not in config.reset) or is_split):
        names = {_SPLIT: UNQUANTIZED}
    if name is not None:
        if len(names) != 1:
            raise InputError(f"--name names one variant, but --precision gives {len(names)}.")
        names = {name: names.popitem()[1]}
    return {
        name: _variant_config(config, name, precision, existing.get(name), toolchain, prequantized)
        for name, precision in names.items()
    }


def _check_foreign_options(config: BuildConfig) -> None:
    """Refuse the options that do not go with a graph or a plan that another tool built."""
    if not (config.onnx or config.plan):
        raise InputError("--io would have no effect without --onnx or --plan.")
    given = "--onnx" if config.onnx else "--plan"
    if config.name is None:
        raise InputError(f"{given} needs the new variant's --name, such as --name theirs.")
    for option in (
        "precision",
        "recipe",
        "ignored_layers",
        "parent",
        "context_parallel",
        "tensor_parallel",
        "modelopt_checkpoint",
    ):
        if is_named(config, option) and getattr(config, option) is not None:
            raise InputError(
                f"{flag(option)} would have no effect with {given}, whose file is used as it is."
            )


def _precisions(
    config: BuildConfig, toolchain: Toolchain, existing: dict[str, Variant], named: Variant | None
) -> list[str]:
    """Return the precisions to quantize to. `named` is the existing variant that --name refers to."""
    names: Sequence[str] = [*filter(toolchain.supports, (FP8.name, INT8.name))]
    if config.precision is not None:
        names = config.precision
    elif existing and "precision" not in config.reset and (named or config.name is None):
        variants = [named] if named else _affected_variants(config, existing)
        return list(dict.fromkeys(v.precision for v in variants if v.precision in PRECISIONS))
    precisions = list(dict.fromkeys(choose("precision", name, [*PRECISIONS, UNQUANTIZED]) for name in names))
    if not precisions:
        raise InputError("--precision is empty. Give fp8, int8, nvfp4, or none for the reference alone.")
    precisions = [precision for precision in precisions if precision != UNQUANTIZED]
    toolchain.require(precisions)
    return precisions


def _affected_variants(config: BuildConfig, existing: dict[str, Variant]) -> list[Variant]:
    """Return the variants whose precisions a build takes when it gives neither --precision nor --name.

    These are the ones that are named after their precision. A variant with a name of its own is changed only
    by a build that gives that name.
    """
    plain = [v for name, v in existing.items() if name == v.precision and not (v.skipping or v.derivation)]
    quantized = {name: v for name, v in existing.items() if v.precision in PRECISIONS and not v.skipping}
    if plain or not quantized:
        return plain
    if any(is_named(config, option) for option in _VARIANT_OPTIONS):
        return [variant for variant in quantized.values() if variant.recipe]  # ModelOpt's takes no options
    if cleared := [option for option in _VARIANT_OPTIONS if option in config.reset]:
        raise InputError(
            f"Say whose {flag(cleared[0])} to reset, with --name and one of: {', '.join(quantized)}."
        )
    return []


def _variant_config(
    config: BuildConfig,
    name: str,
    precision: str,
    old: Variant | None,
    toolchain: Toolchain,
    prequantized: bool,
) -> VariantConfig:
    """Return the config of a child of the reference. Its calibration is chosen once the model is known."""
    stored = RecipeOptions() if old is None or prequantized else old.stored_recipe_options()
    splits = {"context_parallel": old.context_ranks, "tensor_parallel": old.tensor_ranks} if old else {}
    recipe_is_kept = stored.recipe is not None and keeps(config, "recipe")
    config = completed(config, dict(stored) | {option: n for option, n in splits.items() if n > 1}, name)
    split = VariantConfig(
        precision, Recipe(), None, config.context_parallel or 1, config.tensor_parallel or 1
    )
    toolchain.require_ranks(split.ranks * split.tensor_ranks)
    if precision == UNQUANTIZED and split.ranks * split.tensor_ranks == 1:
        raise InputError(
            f"{name} would be the reference over again. Give --context-parallel or --tensor-parallel."
        )
    if precision == UNQUANTIZED or prequantized:
        return split
    if recipe_is_kept:
        recipe = Recipe.parse(stored.recipe, f"The recipe of {name}")
    else:
        recipe = load_recipe("default" if config.recipe is None else config.recipe)
    options = RecipeOptions(
        recipe=None if config.recipe is None else recipe.model_dump(mode="json"),
        ignored_layers=config.ignored_layers or (),
    )
    recipe = recipe.with_(ignored_layers=tuple(dict.fromkeys(recipe.ignored_layers + options.ignored_layers)))
    check_recipe(recipe, precision)
    return replace(split, recipe=adapt_recipe(recipe, precision), recipe_options=options)


def _kept_parent(config: BuildConfig, name: str, old: Variant) -> str | None:
    """Return the parent that a derived variant keeps. It has none if it gets settings of its own."""
    if old.derivation is None or not keeps(config, "parent"):
        return None
    changed = [flag(option) for option in _INHERITED if not keeps(config, option)]
    if [precision.lower() for precision in config.precision or [old.precision]] != [old.precision]:
        changed.append("--precision")
    if changed:
        say(f"{name} no longer follows {old.parent}, since it gets its own {', '.join(changed)}")
    return None if changed else old.parent


def _child_config(
    config: BuildConfig, parent: str, toolchain: Toolchain, bundle: Bundle | None
) -> dict[str, VariantConfig]:
    """Return the one variant that --parent asks for."""
    if config.name is None or bundle is None:
        raise InputError("--parent needs the bundle as --out, and the new variant's --name.")
    options = [option for option in ("precision", *_INHERITED) if is_named(config, option)]
    if inherited := [flag(option) for option in options if getattr(config, option) is not None]:
        raise InputError(f"{', '.join(inherited)} cannot be given with --parent, whose own setting is used.")
    name = variant_name(config.name)
    parent, variant = bundle.variant(parent)
    if variant.skipping:
        raise InputError(
            f"{parent} skips steps. Give --parent {variant.parent}, whose engines it runs, and then skip the "
            "new variant's steps with `trtcmp tune`."
        )
    if parent == REFERENCE or variant.recipe is None:
        raise InputError(
            f"{parent} is not a variant that trtcmp quantized. Give --parent an fp8 or int8 one."
        )
    if name in (parent, *bundle.manifest.ancestors(parent)):
        raise InputError(f"{name} cannot be derived from itself. Give --name another name.")
    old = bundle.manifest.variants.get(name)
    derivation = (old and old.derivation) or Derivation()
    stored = {
        "ignored_layers": derivation.ignored_layers,
        "context_parallel": derivation.ranks,
        "tensor_parallel": derivation.tensor_ranks,
    }
    config = completed(config, stored, name)
    if old is None or old.parent != parent or "recipe" in config.reset:
        derivation = Derivation()  # the layers that `tune` chose were chosen for the old parent
    derivation = derivation.with_(
        ignored_layers=config.ignored_layers or (),
        ranks=config.context_parallel,
        tensor_ranks=config.tensor_parallel,
    )
    child = VariantConfig.child_of(bundle.manifest, parent, derivation)
    toolchain.require([child.precision])
    toolchain.require_ranks(child.ranks * child.tensor_ranks)
    return {name: child}
