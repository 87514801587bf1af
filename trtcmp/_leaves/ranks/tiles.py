"""A tiled decode on several ranks. Rank 0's VAE cuts and blends the tiles, and every rank decodes some.

The VAE asks for one tile after another, so its `decode` runs twice: with blank answers to learn the tiles,
and then with the real ones.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from trtcmp._bundle.manifest import Component
from trtcmp._core.pipelines.patching import replaced
from trtcmp._runtime.engine import Engine, Tensors
from trtcmp._runtime.piecewise_decoder import decode_in_pieces, with_full_caches

# The calls that decode one tile: each one's graph and inputs. There are several if the decoder is causal,
# and then their caches pass from one to the next on the tile's own rank.
Tile = list[tuple[str, Tensors]]


def cut_into_tiles(vae: Any, component: Component, inputs: Tensors) -> list[Tile]:
    tiles: list[Tile] = []
    caches = set(_caches(component).values())

    def note(graph: Component, piece: Tensors) -> Tensors:
        if not caches & piece.keys():
            tiles.append([])
        tiles[-1].append((graph.onnx, {name: t for name, t in piece.items() if name not in caches}))
        return _blank_outputs(graph, piece)

    with ExitStack() as stack:
        for method in (name for name in dir(type(vae)) if name.startswith("blend_")):  # which is slow
            stack.enter_context(replaced(vae, method, lambda first, second, extent: second))
        decode_in_pieces(vae, component, note, inputs)
    return tiles


def decode_tile(component: Component, engines: Mapping[str, Engine], tile: Tile) -> Iterator[Tensors]:
    """Yield the frames that each call gives."""
    names, caches = _caches(component), dict[str, torch.Tensor]()
    for graph, inputs in tile:
        outputs = engines[graph].run(with_full_caches(engines[graph].signature, {**inputs, **caches}))
        caches = {names[name]: tensor for name, tensor in outputs.items() if name in names}
        yield {name: tensor.clone() for name, tensor in outputs.items() if name not in names}


def join_tiles(
    vae: Any, component: Component, inputs: Tensors, frames: Sequence[Tensors]
) -> dict[str, torch.Tensor]:
    """Finish the decode, given what each call of each tile gave, in the order of `cut_into_tiles`."""
    answers = iter(frames)
    return decode_in_pieces(
        vae, component, lambda graph, piece: {**_blank_outputs(graph, piece), **next(answers)}, inputs
    )


def _caches(component: Component) -> dict[str, str]:
    """Map each output that is a cache to the input that takes it in the next call."""
    inputs = {f"output.{spec.name}": spec.name for spec in component.signature.inputs}
    return {spec.name: inputs[spec.name] for spec in component.signature.outputs if spec.name in inputs}


def _blank_outputs(graph: Component, piece: Tensors) -> Tensors:
    """Return outputs that take no memory, and whose sizes follow those of the latents."""
    built = graph.signature.inputs[0]
    latents = piece[built.name]
    return {
        spec.name: latents.new_zeros(()).expand(
            [
                max(size * now // then, 1)
                for size, now, then in zip(spec.shape, latents.shape, built.shape, strict=True)
            ]
        )
        for spec in graph.signature.outputs
    }
