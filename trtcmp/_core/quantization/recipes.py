"""Recipes: how ranges are chosen, and which layers are quantized."""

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
_SETTING_RANGES = ("tokens", "smoothing", "ranges")  # of the corrections


class Recipe(Record):
    ranges: Literal["max", "percentile", "mse"] = "max"
    percentile: float = Field(default=99.999, gt=50, le=100)
    smoothquant_alpha: float | None = Field(default=None, ge=0, le=1)
    fp8_attention: bool = False
    fp8_per_channel: bool = False
    per_token: bool = False  # on every Linear layer, with no trial
    corrections: tuple[Literal["tokens", "smoothing", "bias", "rounding", "ranges", "output"], ...] = ()
    speedups: tuple[Literal["scales", "static", "attention", "outputs"], ...] = ()
    speedup_limit_db: float | None = Field(default=1.0, ge=0)  # the error that they may add; None: no trial
    skip_list: tuple[str, ...] = ()  # globs, which need not match anything
    family_skip_list: bool = True
    avoid_slow_layers: bool = False
    ignored_layers: tuple[str, ...] = ()  # each must match something
    # By component, exact names that stay in 16 bits. Unlike a pattern, an attention's spares its layers.
    unquantized_layers: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    fp8_layers: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # the same for FP8 in place of NVFP4

    @field_validator("ranges", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value


@dataclass(frozen=True)
class QuantizeArgs:
    """What to do to one component's graph."""

    reference: Path
    recipe: Recipe
    precision: str
    selected: Sequence[str]  # layers and attentions
    swappable: bool = False  # whether adapters will change its weights


def load_recipe(given: str | Path | Mapping[str, Any]) -> Recipe:
    """A recipe by name, from a JSON file, or from JSON itself. Unset fields come from its `base`."""
    data: Any = given
    what = "The recipe"
    if isinstance(given, str | Path):
        text = str(given).strip()
        if text.startswith(("{", "[")):
            data = parse_json(text, what)
        elif isinstance(given, Path) or Path(text).suffix or "/" in text:
            what = f"The recipe {text}"
            data = parse_json(read_text(Path(text), "The recipe", _MAX_RECIPE_BYTES), what)
        else:
            return Recipe.parse(_named(text), what)
    if not isinstance(data, Mapping):
        raise InputError(f'{what} must be a JSON object, such as {{"ranges": "mse"}}.')
    fields = dict(data)
    if not isinstance(name := fields.pop("base", "default"), str):
        raise InputError(f'{what}: base must be the name of a recipe, such as "stock".')
    base = _named(name)
    if fields.keys() & {"ranges", "smoothquant_alpha"}:  # the ranges that are asked for are the ones used
        base["corrections"] = [each for each in base.get("corrections", ()) if each not in _SETTING_RANGES]
    recipe = Recipe.parse(base | fields, what)
    if recipe.ranges != "percentile" and fields.get("percentile", Recipe().percentile) != Recipe().percentile:
        raise InputError(f'{what}: percentile would have no effect unless "ranges" is "percentile".')
    if "smoothing" in recipe.corrections and not (recipe.per_token or "tokens" in recipe.corrections):
        raise InputError(f'{what}: "smoothing" would have no effect without "tokens" or "per_token": true.')
    return recipe


def _named(name: str) -> dict[str, Any]:
    shipped = {path.stem: path for path in sorted(data_dir("recipes").glob("*.json"))}
    path = shipped[choose("recipe", name.replace("_", "-"), shipped)]
    fields = parse_json(path.read_text(encoding="utf-8"), str(path))
    return _named(fields.pop("base")) | fields if "base" in fields else fields


def check_recipe(recipe: Recipe, precision: str) -> None:
    """Refuse what would have no effect at this precision."""
    fitting = {"smoothquant_alpha": [INT8], "fp8_attention": [FP8, NVFP4], "fp8_per_channel": [FP8]}
    fitting |= {"per_token": [INT8, FP8], "fp8_layers": [NVFP4]}
    for field, numbers in fitting.items():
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


def recipe_for(recipe: Recipe, precision: str) -> Recipe:
    """The recipe as it applies to this precision. NVFP4's blocks find their own ranges."""
    if precision != NVFP4.name:
        return recipe
    if recipe.ranges != "max":
        raise InputError(
            f'"ranges": "{recipe.ranges}" is for fp8 and int8: nvfp4 finds each block\'s range as it runs. '
            "Add nvfp4 in a second build with another recipe."
        )
    corrections = tuple(name for name in recipe.corrections if name not in _SETTING_RANGES)
    if left_out := [name for name in recipe.corrections if name in _SETTING_RANGES]:
        say(f"The recipe's corrections {', '.join(left_out)} do not apply to nvfp4")
    return recipe.with_(corrections=corrections, speedups=())


def select_layers(
    recipe: Recipe, precisions: Mapping[str, str], recorded: Mapping[str, ComponentInfo]
) -> dict[str, list[str]]:
    """The layers and attentions to quantize in each component that has a precision.

    The attentions that a speed-up may take come last. Their lengths and its trial decide on them.
    """
    names = [name for part in precisions for name in recorded[part].layers]
    ignored = {name for each in recipe.ignored_layers for name in matching(each, names, "The ignored layer")}
    selected, optional = {}, {}
    for part, precision in precisions.items():
        component = recorded[part]
        skipped = [*recipe.skip_list, *(component.skip_list if recipe.family_skip_list else ())]
        if precision == NVFP4.name and part == "unet" and recipe.family_skip_list:
            skipped.append("*to_[qkv]")  # as in ModelOpt's NVFP4 preset for UNets
        allowed = {
            name: layer
            for name, layer in component.layers.items()
            if name not in ignored and not any(within(name, pattern) for pattern in skipped)
        }
        selected[part] = [
            name
            for name, layer in allowed.items()
            if (layer.kind != "attention" or (recipe.fp8_attention and not PRECISIONS[precision].integer))
            and not (recipe.avoid_slow_layers and why_slow(layer, precision))
        ]
        optional[part] = [
            name
            for name, layer in allowed.items()
            if "attention" in recipe.speedups
            and not recipe.fp8_attention
            and (layer.kind, component.role) == ("attention", "denoiser")
            and not why_slow(layer, precision)
            and name not in recipe.unquantized_layers.get(part, ())
        ]
        if not selected[part]:
            raise InputError(
                f"Nothing in {part} would be quantized to {precision}: the recipe and --ignored-layers "
                f"({', '.join(recipe.ignored_layers) or 'none'}) leave out every layer."
            )
    for part in (part for part, precision in precisions.items() if precision == NVFP4.name):
        shapes = (recorded[part].layers[name].weight_shape for name in selected[part])
        if all(NVFP4.for_layer(shape) != NVFP4 for shape in shapes):
            raise InputError(
                f"Nothing in {part} would be in nvfp4, which is for Linear layers whose input width is a "
                f"multiple of {NVFP4.block}. Use fp8."
            )
    kinds = {recorded[part].layers[name].kind for part in selected for name in selected[part]}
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
        raise InputError('"ranges": "percentile" would have no effect: with per_token, no input has a range.')
    for field in ("unquantized_layers", "fp8_layers"):
        _check_named(field, getattr(recipe, field), selected, recorded)
    for part, names in selected.items():
        selected[part] = [name for name in names if name not in recipe.unquantized_layers.get(part, ())]
        if not selected[part]:
            raise InputError(f"Nothing in {part} would be quantized: unquantized_layers names all the rest.")
    return {part: [*names, *optional[part]] for part, names in selected.items()}


def _check_named(
    field: str,
    named: Mapping[str, Sequence[str]],
    parts: Collection[str],
    recorded: Mapping[str, ComponentInfo],
) -> None:
    for part, names in named.items():
        if part not in parts:
            raise InputError(f"{field}: {part!r} is not quantized. {suggest(part, parts)}")
        known = recorded[part].layers
        if (unknown := next((name for name in names if name not in known), None)) is not None:
            raise InputError(f"{field}: {part} has no {unknown!r}. {suggest(unknown, known)}")
