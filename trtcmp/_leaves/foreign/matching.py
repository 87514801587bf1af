"""Matching the inputs and outputs of another tool's file with those of the pipeline's call.

A tensor is matched by --io, then by its name, and then by its shape. This module imports no torch.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from trtcmp._bundle.signature import Binding, Port, Signature, TensorSpec, noisy_input
from trtcmp._util.errors import InputError, suggest

_Limits = Sequence[tuple[int, int]]
_Axes = tuple[int | None, ...]
_ONE = (1, 1)
# The names that demoDiffusion gives, where neither they nor their shapes would settle the match.
_ALIASES = {"sigma": "timestep", "text_embeddings": "last_hidden_state", "pooled_embeddings": "pooler_output"}
_SCALED = re.compile(r"(?P<name>.+?)(?P<operator>[*/])(?P<number>[0-9.]+(e[+-]?[0-9]+)?)")


def match(
    label: str, call: Signature, inputs: Sequence[Port], outputs: Sequence[Port], io: Mapping[str, str]
) -> tuple[tuple[Binding, ...], tuple[Binding, ...]]:
    """Bind each of their inputs, and each of our outputs. `label` names their file in messages."""
    latents = next(
        spec for spec in call.arguments if spec.name == noisy_input([s.name for s in call.arguments])
    )
    named = {theirs: _parse_target(theirs, text) for theirs, text in io.items()}
    ours = {theirs: name for theirs, (name, _) in named.items()}
    known = [spec.name for spec in (*call.arguments, *call.outputs)]
    for port in (*inputs, *outputs):
        if port.name in ours and ours[port.name] not in known:
            problem = f"--io {port.name}={io[port.name]} names no tensor of the pipeline's call"
            raise InputError(f"{problem}. {suggest(ours[port.name], known)}")

    def fits_input(port: Port, spec: TensorSpec) -> bool:
        same_kind = _is_float(port.dtype) == _is_float(spec.dtype) or spec.name == "timestep"
        return same_kind and _bind_input(port, spec, latents, None) is not None

    pairs = _pairs(label, inputs, call.arguments, ours, fits_input, every="theirs")
    batch_symbol = next((port.first_axis for port, spec in pairs if spec is latents), None)
    bound_inputs = []
    for port, spec in pairs:
        if (binding := _bind_input(port, spec, latents, batch_symbol)) is None:
            raise InputError(
                f"{label} takes {port.name} as {describe(port.limits)}, but the pipeline passes "
                f"{spec.name} as {describe(spec.limits)}. Build with the --height, --width and --batch-size "
                "that it was made for, and with no range that it lacks. Guidance doubles the batch."
            )
        bound_inputs.append(binding.with_(scale=named.get(port.name, ("", 1.0))[1]))
    pairs = _pairs(
        label, outputs, call.outputs, ours, lambda *pair: _output_axes(*pair) is not None, every="ours"
    )
    return tuple(bound_inputs), tuple(_bind_output(port, spec) for port, spec in pairs)


def describe(limits: _Limits | None) -> str:
    """Spell a shape, such as [2, 4, 64 to 128, any]."""
    sizes = (
        str(least) if least == most else "any" if most > 2**31 else f"{least} to {most}"
        for least, most in limits or ()
    )
    return "any shape" if limits is None else f"[{', '.join(sizes)}]"


def _parse_target(theirs: str, text: str) -> tuple[str, float]:
    """Read the right side of --io: one of our names, and perhaps a factor, as in timestep/1000."""
    if not (scaled := _SCALED.fullmatch(text.replace(" ", ""))):
        return text, 1.0
    try:
        scale = float(scaled["number"]) ** (1 if scaled["operator"] == "*" else -1)
    except (ValueError, ArithmeticError):
        scale = 0
    if not 0 < scale < math.inf:
        raise InputError(f"--io {theirs}={text} must have a positive factor, as in timestep/1000.")
    return scaled["name"], scale


def _pairs(
    label: str,
    ports: Sequence[Port],
    specs: Sequence[TensorSpec],
    io: Mapping[str, str],
    fits: Callable[[Port, TensorSpec], bool],
    every: Literal["theirs", "ours"],
) -> list[tuple[Port, TensorSpec]]:
    """Pair tensors one to one, until `every` one of that side has a partner."""

    def ends_with(name: str, port: Port) -> bool:
        return f".{name}".endswith(f".{_ALIASES.get(port.name, port.name)}")

    rules: list[Callable[[Port, TensorSpec], bool]] = [
        lambda port, spec: io.get(port.name) == spec.name,
        lambda port, spec: port.name == spec.name,
        lambda port, spec: ends_with(spec.name, port),
        lambda port, spec: len(ports) == len(specs) == 1,
        lambda port, spec: fits(port, spec) and len(port.limits or ()) == len(spec.shape),
        fits,
    ]
    pairs: list[tuple[Port, TensorSpec]] = []
    theirs, ours = list(ports), list(specs)
    for rule in rules:
        while pair := _only_choice(theirs, ours, rule, every):
            pairs.append(pair)
            theirs.remove(pair[0])
            ours.remove(pair[1])
        if rule is rules[0] and (
            twice := [p.name for p in theirs if io.get(p.name) in {s.name for s in specs}]
        ):
            raise InputError(
                f"--io gives {io[twice[0]]} to {twice[0]} and to another tensor. Give it to one."
            )
    if every == "theirs" and theirs:
        raise _unmatched(label, "input", theirs[:1], ours, fits)
    if every == "ours" and ours:
        raise _unmatched(label, "output", theirs, ours[:1], fits)
    return pairs


def _only_choice(
    theirs: Sequence[Port], ours: Sequence[TensorSpec], rule: Callable[[Port, TensorSpec], bool], every: str
) -> tuple[Port, TensorSpec] | None:
    """Find a tensor that needs a partner, and has just one by this rule, which no other such tensor needs."""
    choices = [(port, spec) for port in theirs for spec in ours if rule(port, spec)]
    needy, other = (0, 1) if every == "theirs" else (1, 0)
    sole = [pair for pair in choices if sum(choice[needy] is pair[needy] for choice in choices) == 1]
    return next((pair for pair in sole if sum(choice[other] is pair[other] for choice in sole) == 1), None)


def _unmatched(
    label: str,
    kind: str,
    theirs: Sequence[Port],
    ours: Sequence[TensorSpec],
    fits: Callable[[Port, TensorSpec], bool],
) -> InputError:
    if choices := [f"--io {port.name}={spec.name}" for port in theirs for spec in ours if fits(port, spec)]:
        name = theirs[0].name if kind == "input" else ours[0].name
        return InputError(
            f"The match of the {kind} {name} in {label} is ambiguous. Give {' or '.join(choices)}."
        )
    their_side, our_side = (
        ", ".join(f"{tensor.name} {describe(tensor.limits)}" for tensor in side) or "none"
        for side in (theirs, ours)
    )
    if kind == "input":
        problem = f"takes {their_side}, which fits none of the inputs that the pipeline has left: {our_side}"
    else:
        problem = f"has no output that fits the pipeline's {our_side}. Those that are left are: {their_side}"
    return InputError(
        f"{label} {problem}. Check that it is this component of this model, and that the build has the "
        "size and the options that it was made for."
    )


def _bind_input(
    port: Port, spec: TensorSpec, latents: TensorSpec, batch_symbol: str | None
) -> Binding | None:
    """Work out how our tensor becomes their input, or return None if no exact conversion makes it fit."""
    ways: dict[Literal["same", "first", "repeated"], _Limits] = {"same": spec.limits}
    if len(spec.shape) == 1 and spec.limits != [_ONE]:
        ways["first"] = [_ONE]
    elif len(spec.shape) == 1 and latents.limits[0] != _ONE:
        repeated: dict[Literal["same", "first", "repeated"], _Limits] = {"repeated": latents.limits[:1]}
        ways = repeated | ways if batch_symbol and port.first_axis == batch_symbol else ways | repeated
    for rows, limits in ways.items():
        axes = tuple(range(len(limits))) if port.limits is None else _aligned(limits, port.limits)
        if axes is not None:
            return Binding(theirs=port.name, ours=spec.name, dtype=port.dtype, axes=axes, rows=rows)
    return None


def _output_axes(port: Port, spec: TensorSpec) -> _Axes | None:
    if port.limits is None:
        return tuple(range(len(spec.shape)))
    if (sources := _aligned([(size, size) for size in spec.shape], port.limits)) is None:
        return None
    return tuple(sources.index(axis) if axis in sources else None for axis in range(len(spec.shape)))


def _bind_output(port: Port, spec: TensorSpec) -> Binding:
    """Exporters often declare an output's shape wrongly, so one that does not fit is left to the check."""
    axes = _output_axes(port, spec) or tuple(range(len(spec.shape)))
    return Binding(theirs=port.name, ours=spec.name, dtype=port.dtype, axes=axes)


def _aligned(ours: _Limits, theirs: _Limits, axis: int = 0) -> _Axes | None:
    """Give each of their axes one of ours that it covers. Axes of size 1 may be dropped or added."""
    if not theirs:
        return () if all(limits == _ONE for limits in ours) else None
    least, most = theirs[0]
    covers = ours and least <= ours[0][0] and ours[0][1] <= most
    if covers and (rest := _aligned(ours[1:], theirs[1:], axis + 1)) is not None:
        return (axis, *rest)
    if ours and ours[0] == _ONE and (rest := _aligned(ours[1:], theirs, axis + 1)) is not None:
        return rest
    if (most == 1 or (least == 1 and not axis)) and (rest := _aligned(ours, theirs[1:], axis)) is not None:
        return (None, *rest)
    return None


def _is_float(dtype: str) -> bool:
    return "float" in dtype
