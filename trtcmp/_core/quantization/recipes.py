"""Recipes, which say what layers are quantized and how their activation ranges are chosen."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from trtcmp._bundle.manifest import ComponentInfo
from trtcmp._config.precisions import FP8, INT8, NVFP4, PRECISIONS
from trtcmp._core.inputs.patterns import matching, within
from trtcmp._core.inputs.text import parse_json, read_text
from trtcmp._core.quantization.slow_layers import why_slow
from trtcmp._util.console import say
from trtcmp._util.errors import InputError, choose, suggest
from trtcmp._util.files import data_dir
from trtcmp._util.records import Record

_MAX_RECIPE_BYTES = 1 << 20
_RANGE_CORRECTIONS = (
    "tokens",
    "smoothing",
    "centring",
    "ranges",
)  # the corrections that replace activation ranges
# The fields that have an effect only at some precisions. An error suggests the first.
_FIELD_PRECISIONS = {
    "smoothquant_alpha": (INT8,),
    "fp8_attention": (FP8, NVFP4),
    "fp8_per_channel": (FP8,),
    "per_token": (INT8, FP8),
    "fp8_layers": (NVFP4,),
}


class Recipe(Record):
    """The settings of one quantized variant. docs/reference/recipes.md explains each field."""

    ranges: Literal["max", "percentile", "mse"] = "max"
    percentile: float = Field(default=99.999, gt=50, le=100)
    smoothquant_alpha: float | None = Field(default=None, ge=0, le=1)
    fp8_attention: bool = False
    fp8_per_channel: bool = False
    per_token: bool = False  # on every Linear layer, with no trial
    corrections: tuple[
        Literal["tokens", "smoothing", "centring", "bias", "rounding", "ranges", "output"], ...
    ] = ()
    speedups: tuple[Literal["scales", "static", "attention", "outputs"], ...] = ()
    speedup_limit_db: float | None = Field(default=1.0, ge=0)  # the error that they may add; None: no trial
    skip_list: tuple[str, ...] = ()  # globs, which need not match anything
    family_skip_list: bool = True
    avoid_slow_layers: bool = False
    ignored_layers: tuple[str, ...] = ()  # each must match something
    # By component, exact names to keep in 16 bits. Unlike a pattern, an attention's name spares its layers.
    unquantized_layers: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    fp8_layers: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # the same for FP8 in place of NVFP4

    @field_validator("ranges", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value


@dataclass(frozen=True)
class QuantizeArgs:
    """How to quantize one component's reference graph."""

    reference: Path
    recipe: Recipe
    precision: str
    selected: Sequence[str]  # the names of the layers and attentions to quantize
    swappable: bool = False  # whether LoRA adapters will change its weights


def load_recipe(source: str | Path | Mapping[str, object]) -> Recipe:
    """Load a recipe from a name, a JSON file, JSON text or a mapping. Unset fields come from its `base`."""
    data: object = source
    what = "The recipe"
    if isinstance(source, str | Path):
        text = str(source).strip()
        if text.startswith(("{", "[")):
            data = parse_json(text, what)
        elif isinstance(source, Path) or Path(text).suffix or "/" in text:
            what = f"The recipe {text}"
            data = parse_json(read_text(Path(text), "The recipe", _MAX_RECIPE_BYTES), what)
        else:
            return Recipe.parse(_shipped_fields(text), what)
    if not isinstance(data, Mapping):
        raise InputError(f'{what} must be a JSON object, such as {{"ranges": "mse"}}.')
    fields = dict(data)
    if not isinstance(name := fields.pop("base", "default"), str):
        raise InputError(f'{what}: base must be the name of a recipe, such as "stock".')
    base = _shipped_fields(name)
    if fields.keys() & {"ranges", "smoothquant_alpha"}:  # no correction may override an explicit choice
        base["corrections"] = [c for c in base.get("corrections", ()) if c not in _RANGE_CORRECTIONS]
    recipe = Recipe.parse(base | fields, what)
    if recipe.ranges != "percentile" and fields.get("percentile", Recipe().percentile) != Recipe().percentile:
        raise InputError(f'{what}: percentile would have no effect unless "ranges" is "percentile".')
    if "smoothing" in recipe.corrections and not (recipe.per_token or "tokens" in recipe.corrections):
        raise InputError(f'{what}: "smoothing" would have no effect without "tokens" or "per_token": true.')
    return recipe


def _shipped_fields(name: str) -> dict[str, Any]:
    """Read the fields of a recipe that ships with trtcmp, with those of its bases."""
    shipped = {path.stem: path for path in sorted(data_dir("recipes").glob("*.json"))}
    path = shipped[choose("recipe", name.replace("_", "-"), shipped)]
    fields = parse_json(path.read_text(encoding="utf-8"), str(path))
    return _shipped_fields(fields.pop("base")) | fields if "base" in fields else fields


def check_recipe(recipe: Recipe, precision: str) -> None:
    """Refuse a recipe with a field that would have no effect at this precision."""
    for field, numbers in _FIELD_PRECISIONS.items():
        if getattr(recipe, field) != getattr(Recipe(), field) and PRECISIONS[precision] not in numbers:
            only = numbers[0].name
            raise InputError(
                f"The recipe's {field} is for {only}, and would have no effect on {precision}. "
                f"Build with --precision {only}, and add {precision} in a second build with another recipe."
            )
    if recipe.smoothquant_alpha is not None and recipe.ranges != "max":
        raise InputError(
            f'SmoothQuant sets its own ranges, so "ranges": "{recipe.ranges}" would have no effect.'
        )


def adapt_recipe(recipe: Recipe, precision: str) -> Recipe:
    """Adapt a recipe to a precision. NVFP4 scales its blocks at run time, and has no speed-ups."""
    if precision != NVFP4.name:
        return recipe
    if recipe.ranges != "max":
        raise InputError(
            f'"ranges": "{recipe.ranges}" is for fp8 and int8: nvfp4 finds each block\'s range as it runs. '
            "Add nvfp4 in a second build with another recipe."
        )
    corrections = tuple(name for name in recipe.corrections if name not in _RANGE_CORRECTIONS)
    if left_out := [name for name in recipe.corrections if name in _RANGE_CORRECTIONS]:
        say(f"The recipe's corrections {', '.join(left_out)} do not apply to nvfp4")
    return recipe.with_(corrections=corrections, speedups=())


def select_layers(
    recipe: Recipe, precisions: Mapping[str, str], recorded: Mapping[str, ComponentInfo]
) -> dict[str, list[str]]:
    """Return the layers and attentions to quantize in each component that has a precision.

    The attentions that the "attention" speed-up may take come last. `quantize` decides on those, by their
    lengths and a trial.
    """
    all_names = [name for component in precisions for name in recorded[component].layers]
    ignored = {
        n for pattern in recipe.ignored_layers for n in matching(pattern, all_names, "The ignored layer")
    }
    selected, optional = {}, {}
    for component, precision in precisions.items():
        info = recorded[component]
        skipped = [*recipe.skip_list, *(info.skip_list if recipe.family_skip_list else ())]
        if precision == NVFP4.name and component == "unet" and recipe.family_skip_list:
            skipped.append("*to_[qkv]")  # as in ModelOpt's NVFP4 preset for UNets
        allowed = {
            name: layer
            for name, layer in info.layers.items()
            if name not in ignored and not any(within(name, pattern) for pattern in skipped)
        }
        selected[component] = {
            name: layer
            for name, layer in allowed.items()
            if (layer.kind != "attention" or (recipe.fp8_attention and not PRECISIONS[precision].integer))
            and not (recipe.avoid_slow_layers and why_slow(layer, precision))
        }
        if not selected[component]:
            raise InputError(
                f"Nothing in {component} would be quantized to {precision}: the recipe and --ignored-layers "
                f"({', '.join(recipe.ignored_layers) or 'none'}) leave out every layer."
            )
        shapes = (layer.weight_shape for layer in selected[component].values())
        if precision == NVFP4.name and all(NVFP4.for_layer(shape) != NVFP4 for shape in shapes):
            raise InputError(
                f"Nothing in {component} would be in nvfp4, which is for Linear layers whose input width is "
                f"a multiple of {NVFP4.block}. Use fp8."
            )
        optional[component] = [
            name
            for name, layer in allowed.items()
            if "attention" in recipe.speedups
            and not recipe.fp8_attention
            and (layer.kind, info.role) == ("attention", "denoiser")
            and not why_slow(layer, precision)
        ]
    _check_layer_kinds(recipe, {layer.kind for layers in selected.values() for layer in layers.values()})
    _check_exact_names(recipe, {component: recorded[component].layers for component in precisions})

    result = {}
    for component, layers in selected.items():
        in_16_bits = set(recipe.unquantized_layers.get(component, ()))
        if in_16_bits.issuperset(layers):
            raise InputError(
                f"Nothing in {component} would be quantized: unquantized_layers names every layer that the "
                "recipe leaves."
            )
        result[component] = [name for name in (*layers, *optional[component]) if name not in in_16_bits]
    return result


def _check_layer_kinds(recipe: Recipe, kinds: Collection[str]) -> None:
    """Refuse a field that applies to none of the kinds of layer which are selected."""
    if recipe.fp8_attention and "attention" not in kinds:
        raise InputError(
            "fp8_attention would have no effect: no attention is left whose head size is a multiple of 16. "
            'Set "avoid_slow_layers": false to quantize the others.'
        )
    if recipe.smoothquant_alpha is not None and "linear" not in kinds:
        raise InputError("SmoothQuant would have no effect: it smooths Linear layers, and none is quantized.")
    if recipe.per_token and "linear" not in kinds:
        raise InputError("per_token would have no effect: it is for Linear layers, and none is quantized.")
    if recipe.per_token and recipe.ranges == "percentile" and "conv" not in kinds:
        raise InputError(
            '"ranges": "percentile" would have no effect: with per_token, no input has a calibrated '
            "activation range."
        )


def _check_exact_names(recipe: Recipe, layers: Mapping[str, Collection[str]]) -> None:
    """Refuse a name in `unquantized_layers` or `fp8_layers` that is no layer of a quantized component."""
    for field in ("unquantized_layers", "fp8_layers"):
        for component, names in getattr(recipe, field).items():
            if component not in layers:
                raise InputError(f"{field}: {component!r} is not quantized. {suggest(component, layers)}")
            for name in names:
                if name not in layers[component]:
                    raise InputError(
                        f"{field}: {component} has no {name!r}. {suggest(name, layers[component])}"
                    )
