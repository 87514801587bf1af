"""The engines that a search starts from: the bundle's own variants, and the precisions that it lacks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from trtcmp._build.request import VariantConfig
from trtcmp._build.stages import MODEL_PACKAGES
from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import REFERENCE, WITHHELD, Derivation, RecipeOptions, Variant
from trtcmp._config.precisions import PRECISIONS
from trtcmp._core.compiler.estimate import find_card
from trtcmp._core.compiler.kernels import macs_shares
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.quantization.recipes import adapt_recipe, check_recipe, load_recipe
from trtcmp._leaves.ranking.groups import LayerGroup, Ranking, in_nvfp4
from trtcmp._leaves.tuning.rebuilding import TrialBuilder, plan_to_follow
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._runtime.config import RunConfig, check_ranks, rank_driver
from trtcmp._util import torchrun
from trtcmp._util.console import say
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest, versions

_NEW = "~new"  # ends the label of a new precision whose name a variant that cannot be used here has taken


@dataclass
class Base:
    """Engines of which a search may keep layers in more bits, or skip steps."""

    label: str
    run_config: RunConfig  # with every step computed
    config: VariantConfig | None = None  # how it was built, if it is not in the bundle
    ranking: Ranking | None = None  # once its layers have been ranked

    @property
    def variant(self) -> Variant:
        return self.run_config.variant

    @property
    def is_quantized(self) -> bool:
        return any(component.precision for component in self.variant.components.values())

    @property
    def bits(self) -> int:
        """The width of the work that its quantized share counts."""
        return 4 if in_nvfp4(self.variant) else 8

    def kept_groups(self, count: int) -> list[LayerGroup]:
        return self.ranking.groups[:count] if self.ranking else []

    def quantized_share(self, kept: int = 0) -> float:
        """Return the share of multiply-adds in its narrowest format, once `kept` groups are out of it."""
        shares = macs_shares(self.run_config.bundle.manifest, self.variant)
        whole = sum(shares[layer] for layer in in_nvfp4(self.variant) or shares)
        return round(whole - sum(group.macs_share for group in self.kept_groups(kept)), 9)

    def key(self, kept: int) -> str:
        """Return a key for the engines that keep `kept` groups, whatever they are called."""
        graphs, files = self.variant.components.values(), self.run_config.bundle.manifest.files
        contents = [(graph.quantized, graph.ranks, files.get(graph.data)) for graph in graphs]
        # A graph holds its variant's name, so one that was built for this search is known by its recipe.
        origin = self.variant.recipe if self.config else sorted(self.run_config.files().values())
        return digest(origin, contents, [(group.ids, group.to_bits) for group in self.kept_groups(kept)])

    def child_config(self, kept: int) -> VariantConfig:
        """Return the config of the variant that keeps the first `kept` groups of layers in more bits."""
        if self.config and not kept:
            return self.config
        groups = self.kept_groups(kept)
        derivation = Derivation(unquantized_layers=_layers_in(16, groups), fp8_layers=_layers_in(8, groups))
        child = VariantConfig.child_of(self.run_config.bundle.manifest, self.run_config.name, derivation)
        if self.config:  # its parent will not be in the bundle
            return replace(child, parent=REFERENCE, derivation=None, parent_key=None)
        return child

    def why_layers_are_fixed(self) -> str | None:
        """Say why none of its layers can be kept in more bits, or return None if they can."""
        variant = self.variant
        precisions = {name for graph in variant.components.values() for name in graph.quantized.values()}
        if not precisions or variant.recipe is None or variant.calibration is None:
            return f"{self.label} is not a variant that trtcmp quantized. Tune an fp8 or int8 one."
        if others := precisions - PRECISIONS.keys():
            return f"{self.label} has layers in {min(others)}, which cannot be ranked. Tune fp8 or int8."
        return _why_nothing_can_be_built(self.run_config.bundle)


def _layers_in(bits: int, groups: Sequence[LayerGroup]) -> dict[str, tuple[str, ...]]:
    layers: dict[str, tuple[str, ...]] = {}
    for group in (group for group in groups if group.to_bits == bits):
        layers[group.component] = (*layers.get(group.component, ()), *group.layers)
    return layers


def _why_nothing_can_be_built(bundle: Bundle) -> str | None:
    calibrations = (variant.calibration for variant in bundle.manifest.variants.values())
    if bundle.manifest.packed.slim or any(c and c.prompts == WITHHELD for c in calibrations):
        return (
            f"{bundle.root} was packed without its graphs or its calibration prompts. "
            "Tune the bundle that it was packed from."
        )
    for package, installed in versions(*MODEL_PACKAGES, "onnx", "onnx-ir").items():
        if (built := bundle.manifest.versions.get(package, installed)) != installed:
            return (
                f"{bundle.root} was built with {package} {built}, and this is {installed}, so a rebuilt "
                "variant might not match its reference. Run `trtcmp build` again first."
            )
    return None


def named_base(request: TuneRequest, name: str) -> Base:
    """Return the engines of one variant, and refuse them if they cannot be tuned as the request asks."""
    variants, least_share = request.bundle.manifest.variants, request.config.min_quantized
    if variants[name].borrows_engines(name) and (parent := variants[name].parent) in variants:
        name = parent
    base = Base(name, request.run_config(name))
    base.run_config.check()
    check_ranks([base.run_config])
    if request.start and request.tunes_layers and (reason := base.why_layers_are_fixed()):
        raise InputError(reason)
    if least_share is not None and (share := base.quantized_share()) < least_share:
        raise InputError(
            f"--min-quantized is {least_share}, but {name} has only {share:.4f} of its multiply-adds in "
            f"{base.bits} bits, and tuning only lowers that. Ask for less, or ignore fewer layers at build."
        )
    return base


def existing_bases(request: TuneRequest) -> list[Base]:
    """Return the bundle's variants that the search starts from. It says why it leaves one out."""
    variants = request.bundle.manifest.variants
    if request.start:
        return [named_base(request, request.start)]
    if request.point:
        return [named_base(request, request.point.base)] if request.point.base in variants else []
    bases, precisions = [], _wanted_precisions(request)
    for name, variant in _untuned_variants(request).items():
        if variant.precision in PRECISIONS and variant.precision not in precisions:
            continue
        try:
            bases.append(named_base(request, name))
        except InputError as error:
            say(f"Leaving out {name}: {error}")
    return bases


def _untuned_variants(request: TuneRequest) -> dict[str, Variant]:
    """Return the variants that no search made. What one found, another can find again.

    A pack may have nothing but a search's result, so there those count too.
    """
    manifest = request.bundle.manifest

    def is_tuned(name: str, variant: Variant) -> bool:
        parent = manifest.variants.get(variant.parent or "")
        if parent and variant.parent != REFERENCE:
            return bool(variant.skipping) or parent.ranks == variant.ranks
        keeps_layers = (variant.recipe or {}).get("unquantized_layers") and not variant.recipe_options
        is_result = variant.skipping or keeps_layers or name == manifest.default_variant
        return (
            variant.parent == REFERENCE
            and bool(is_result)
            and (variant.borrows_engines(name) or not manifest.is_pack)
        )

    return {
        name: variant
        for name, variant in manifest.variants.items()
        if name != request.name and not is_tuned(name, variant)
    }


def new_bases(request: TuneRequest, existing: Sequence[Base], builder: TrialBuilder) -> list[Base]:
    """Build each precision that the bundle lacks, with the options of its first quantized variant."""
    manifest = request.bundle.manifest
    quantized = {
        name: v
        for name, v in _untuned_variants(request).items()
        if v.precision in PRECISIONS and not v.is_foreign
    }
    wanted = [
        name
        for name in _wanted_precisions(request)
        if name not in {base.variant.precision for base in existing if not base.variant.is_foreign}
    ]
    if request.point:
        wanted = [name for name in wanted if name == request.point.base.removesuffix(_NEW) and not existing]
    if request.start or not wanted:
        return []
    reason = _why_nothing_can_be_built(request.bundle)
    if manifest.is_pack:
        reason = f"{request.bundle.root} is a pack. Tune the bundle that it was packed from."
    if any(variant.recipe is None for variant in quantized.values()):
        reason = "The model was quantized by ModelOpt, in one precision."
    if reason:
        say(f"Not building {' or '.join(wanted)}. {reason}")
        return []

    template = request.run_config(next(iter(quantized), REFERENCE))
    plan = plan_to_follow(request.reference)
    bases = []
    for precision in wanted:
        say(f"Building {precision}, which the bundle lacks, under the name {request.name}")
        config = _config_like(template, precision)
        variant = builder.build(config, plan, with_plan=True)
        label = precision if precision not in manifest.variants else precision + _NEW
        builder.keep_latest(label)
        run_config = replace(request.reference, bundle=builder.preview(variant), name=request.name)
        bases.append(Base(label, run_config, config))
    return [base for base in bases if base.quantized_share() >= (request.config.min_quantized or 0)]


def _wanted_precisions(request: TuneRequest) -> list[str]:
    """Return the precisions that --precision allows, and that both the plans' target and --gpu have."""
    toolchain = Toolchain.of(plan_to_follow(request.reference))
    if request.precisions is not None:
        toolchain.require(request.precisions)
    capability = find_card(request.config.gpu).capability if request.config.gpu else toolchain.capability
    built = {variant.precision for variant in request.bundle.manifest.variants.values()}
    return [
        name
        for name in (PRECISIONS if request.precisions is None else request.precisions)
        if (toolchain.supports(name) or name in built)
        and (not request.config.gpu or PRECISIONS[name].oldest_gpu <= capability)
    ]


def _config_like(template: RunConfig, precision: str) -> VariantConfig:
    """Return the config of a precision with the template's calibration, ignored layers and recipe.

    A recipe that is meant for another precision gives way to the default one.
    """
    ranks = torchrun.world_size() if rank_driver.get() else 1
    if template.name == REFERENCE:
        return _config_for(precision, RecipeOptions(), ranks)
    options, sampling = template.variant.stored_recipe_options(), template.bundle.manifest.sampling
    calibration = VariantConfig.as_built(template.name, template.variant, sampling).calibration
    with suppress(InputError):
        return replace(_config_for(precision, options, ranks), calibration=calibration)
    return replace(_config_for(precision, options.with_(recipe=None), ranks), calibration=calibration)


def _config_for(precision: str, options: RecipeOptions, ranks: int) -> VariantConfig:
    recipe = load_recipe(options.recipe or "default")
    recipe = recipe.with_(ignored_layers=tuple(dict.fromkeys(recipe.ignored_layers + options.ignored_layers)))
    check_recipe(recipe, precision)
    return VariantConfig(precision, adapt_recipe(recipe, precision), ranks=ranks, recipe_options=options)
