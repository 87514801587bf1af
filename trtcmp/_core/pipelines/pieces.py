"""Recording how a VAE decodes in pieces: a video frame by frame, or a large picture tile by tile.

A VAE's `decode` cuts the latents, calls its `decoder` module on each piece, and joins the results. Where it
makes several such calls, only `decoder` becomes a graph, and the VAE's own Python does the rest. So the graph
and its working memory do not grow with the frames or the tiles.

A causal decoder keeps the last frames of each layer's input, in a list that it is passed and writes into.
These caches become inputs and outputs of the graph.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from pydantic import JsonValue
from torch._subclasses import FakeTensorMode

from trtcmp._core.graph.layers import FRAME_AXIS
from trtcmp._core.pipelines.calls import Call, bound_arguments, split_result, with_defaults
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.probing import Probe, counted_layers, shapes_only

RESULT = "result"  # beside the caches, in what `with_caches` returns
_FRAMES_TO_FILL_CACHES = 4


@dataclass(frozen=True)
class PieceProbes:
    """The calls of `decoder` that one graph serves. Their tensors have shapes, but no real values."""

    traced: Probe
    # "least" and "most", if the pieces differ in shape, and "small" if the graph is checked at that size.
    others: dict[str, Probe]
    calls: float  # in one `decode` at the bundle's own size, counted in pieces as large as `traced`


def cutting_settings(vae: torch.nn.Module) -> dict[str, JsonValue]:
    """Return the attributes with which a VAE of diffusers decides how to cut its input."""
    return {
        name: value
        for name, value in vars(vae).items()
        if name.startswith(("use_", "tile_")) and isinstance(value, int | float)
    }


def with_caches(decoder: Callable[..., object], /, **arguments: object) -> dict[str, object]:
    """Call the decoder without changing its arguments. Return its result, and each list of caches by name."""
    lists = {name: list(value) for name, value in arguments.items() if isinstance(value, list)}
    result = decoder(**arguments | lists)
    return {RESULT: result} | {
        name: items for name, items in lists.items() if any(map(torch.is_tensor, items))
    }


def decode_with(vae: Any, call: Call, answer: Callable[[Call], Mapping[str, Any]]) -> object:
    """Run the VAE's own `decode`, and have `answer` do for each piece what `with_caches` would."""
    forward = partial(type(vae.decoder).forward, vae.decoder)

    def decoder(*args: object, **kwargs: object) -> object:
        arguments = bound_arguments(forward, args, kwargs)
        arguments |= with_defaults(forward, arguments)  # in this order, so that the latents come first
        copies = {name: list(value) for name, value in arguments.items() if isinstance(value, list)}
        outputs = answer(Call.of(arguments | copies))
        for name in outputs.keys() - {RESULT}:
            arguments[name][:] = outputs[name]
        return outputs[RESULT]

    with replaced(vae.decoder, "forward", decoder):
        return type(vae).decode(vae, **call.arguments())


def form_of(shapes: Mapping[str, Sequence[int]]) -> tuple[object, ...]:
    """Return what two calls must have in common for one graph to serve both.

    Besides having no caches yet, a video's first frame is special in that it is not upsampled in time.
    """
    latents = next(iter(shapes.values()))
    return (len(latents) == 5 and latents[FRAME_AXIS] == 1, *sorted(shapes))


def probe_pieces(vae: torch.nn.Module, own: Call, others: Mapping[str, Call]) -> list[PieceProbes]:
    """Record the pieces of a `decode` at the bundle's own size and at the `others`.

    Return the probes for the main graph, followed by those for the first frame's if it needs one. Return
    nothing if the VAE decodes in one piece, or in more kinds of piece than that.
    """
    if not isinstance(getattr(vae, "decoder", None), torch.nn.Module):
        return []
    ends = [call for label, call in others.items() if label != "small"]
    own_pieces, *at_ends = (_record(vae, call) for call in (own, *ends))
    if all(len(pieces) < 2 for pieces in (own_pieces, *at_ends)):
        return []
    served = _steady_pieces(vae, own)
    for call in [*ends, *_smallest_tiles(ends, at_ends)]:
        served += _steady_pieces(vae, call)
    small = _steady_pieces(vae, others["small"]) if "small" in others else []
    forms = dict.fromkeys(_form(piece) for piece in sorted(served, key=_size, reverse=True))
    if len(forms) > 2:
        return []
    own_forms = [form if (form := _form(piece)) in forms else next(iter(forms)) for piece in own_pieces]

    def probes_of(form: tuple[object, ...]) -> PieceProbes:
        alike = [piece for piece in served if _form(piece) == form]
        at_own_size = [piece for piece, its in zip(own_pieces, own_forms, strict=True) if its == form]
        shapes = [_latents(piece).shape for piece in at_own_size]
        traced = max([piece for piece in alike if _latents(piece).shape in shapes] or alike, key=_size)
        least, most = _end(alike, min), _end(alike, max)
        probes = {"least": least, "most": most} if least.call.shapes() != most.call.shapes() else {}
        if at_small_size := [piece for piece in small if _form(piece) == form]:
            probes["small"] = at_small_size[0]
        calls = sum(_latents(piece).numel() for piece in at_own_size) / _latents(traced).numel()
        return PieceProbes(traced, probes, calls)

    return [probes_of(form) for form in forms]


def _record(vae: torch.nn.Module, call: Call) -> list[Probe]:
    """Run `decode` on fake tensors, which take no memory, and return a probe of each piece."""
    pieces, weight = [], next(vae.parameters())
    forward = partial(type(vae.decoder).forward, vae.decoder)  # type: ignore[union-attr]

    def answer(piece: Call) -> Mapping[str, object]:
        with counted_layers(vae) as (layers, shapes):
            result = with_caches(forward, **piece.arguments())
        pieces.append(Probe(piece, *split_result(result), layers, shapes))
        return result

    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True), shapes_only():
        blanks = {name: weight.new_zeros(shape) for name, shape in call.shapes().items()}
        decode_with(vae, replace(call, tensors=blanks), answer)
    return [_end([piece], max) for piece in pieces]


def _steady_pieces(vae: torch.nn.Module, call: Call) -> list[Probe]:
    """Record a `decode`. For a causal decoder, leave out the pieces whose caches are not full yet.

    At run time those caches are filled up with zeros, which is what the decoder pads its input with.
    """
    pieces = _record(vae, call)
    if not any(len(piece.nesting["fields"]) > 1 for piece in pieces):  # type: ignore[index, call-overload, arg-type]
        return pieces
    pieces = _record(vae, _resized(call, {FRAME_AXIS: _FRAMES_TO_FILL_CACHES}))

    def cached_frames(piece: Probe) -> int:
        return sum(shape[FRAME_AXIS] for name, shape in piece.call.shapes().items() if "." in name)

    full = max(map(cached_frames, pieces))
    return [piece for piece in pieces if cached_frames(piece) in (0, full)]


def _smallest_tiles(ends: Sequence[Call], pieces: Sequence[list[Probe]]) -> list[Call]:
    """Return calls whose pieces are as small as any within the ranges. A last tile may be a single row."""
    if not ends:
        return []
    (least, most), tile = (next(iter(end.shapes().values())) for end in ends), _latents(pieces[1][0]).shape
    cut = [axis for axis in range(2, len(most)) if least[axis] < most[axis] and 1 < tile[axis] < most[axis]]
    in_space = {axis: 1 for axis in cut if axis >= len(most) - 2}
    in_time = [{FRAME_AXIS: 1}, {FRAME_AXIS: 2}] if len(in_space) < len(cut) else [{}]
    return [_resized(ends[0], in_space | frames) for frames in in_time] if cut else []


def _resized(call: Call, sizes: Mapping[int, int]) -> Call:
    """Return the call with blank latents, which have these sizes on some of their axes."""
    name, latents = next(iter(call.tensors.items()))
    shape = [sizes.get(axis, size) for axis, size in enumerate(latents.shape)]
    return replace(call, tensors=call.tensors | {name: torch.zeros(()).expand(shape)})


def _end(pieces: Sequence[Probe], pick: Callable[..., int]) -> Probe:
    """Return a probe of blank tensors, with the least or the most that the pieces have on each axis."""

    def blanks(groups: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        return {
            name: torch.zeros((), dtype=tensor.dtype).expand(
                [pick(sizes) for sizes in zip(*(group[name].shape for group in groups), strict=True)]
            )
            for name, tensor in groups[0].items()
        }

    call = replace(pieces[0].call, tensors=blanks([piece.call.tensors for piece in pieces]))
    return replace(pieces[0], call=call, outputs=blanks([piece.outputs for piece in pieces]))


def _latents(piece: Probe) -> torch.Tensor:
    return next(iter(piece.call.tensors.values()))


def _size(piece: Probe) -> tuple[int, int]:
    return len(piece.call.tensors), _latents(piece).numel()


def _form(piece: Probe) -> tuple[object, ...]:
    return form_of(piece.call.shapes())
