"""Answering a pipeline's call for any number of outputs with the batches that engines take."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves

from trtcmp._config.sampling import PER_PROMPT
from trtcmp._core.pipelines.conditioning import shared_images
from trtcmp._core.pipelines.family import Arguments
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError

_IMAGES = ("image", "mask_image", "control_image")

# Takes a batch's arguments and the positions of its outputs in the call, and returns the pipeline's result.
_RunBatch = Callable[[Arguments, Sequence[int]], Any]


def in_batches(
    pipeline: Pipeline, arguments: Arguments, batch_range: tuple[int, int], run_batch: _RunBatch
) -> object:
    """Split a call into batches whose sizes are in `batch_range`, and join their results."""
    (least, most), count = batch_range, _count(arguments)
    if least <= count <= most or count < 1:
        return run_batch(arguments, range(count))
    generators = tree_leaves(arguments.get("generator") or torch.default_generator)
    states = [generator.get_state() for generator in generators]
    shared = {name: arguments[name] for name in shared_images(pipeline) if name in arguments}
    divisible = {name: value for name, value in arguments.items() if name not in shared}
    try:
        return _split(divisible, count, batch_range, lambda batch, rows: run_batch(batch | shared, rows))
    except InputError as refusal:  # with guidance turned on or off, the engines may take the call as it is
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        with suppress(InputError, ValueError):  # diffusers refuses with the latter
            return run_batch(arguments, range(count))
        raise refusal


def _split(arguments: Arguments, count: int, batch_range: tuple[int, int], run_batch: _RunBatch) -> object:
    """Run the batches. One that is too short is filled up with repeats of its last output."""
    least, most = batch_range
    results = []
    for start in range(0, count, most):
        positions = list(range(start, min(start + most, count)))
        spares = max(least - len(positions), 0)
        positions += positions[-1:] * spares
        batch = {name: _select(name, value, positions, count) for name, value in arguments.items()}
        if spares and (generators := batch.get("generator")):  # or a spare would draw the last output's noise
            generators[-spares:] = [torch.Generator(generators[0].device)] * spares
        results.append(run_batch(batch, positions))
    if isinstance(first := results[0], tuple):
        return tuple(_joined(pieces, count) for pieces in zip(*results, strict=True))
    return replace(first, **{name: _joined([result[name] for result in results], count) for name in first})


def _count(arguments: Arguments) -> int:
    """Count the outputs that a call asks for."""
    prompts = arguments.get("prompt") or arguments.get("prompt_embeds")
    if prompts is None:
        return arguments.get("batch_size") or 1
    per_prompt = next(filter(None, map(arguments.get, PER_PROMPT)), 1)
    return per_prompt * (1 if isinstance(prompts, str) else len(prompts))


def _select(name: str, value: Any, positions: Sequence[int], count: int) -> Any:
    """Cut an argument down to the outputs at `positions`, out of `count`.

    It may hold a single item for all outputs, one for each prompt, or one for each output.
    """
    if name in (*PER_PROMPT, "batch_size"):
        return len(positions) if name == "batch_size" else 1
    if "prompt" not in name and name not in (*_IMAGES, "latents", "generator"):
        return value
    if isinstance(value, Image.Image) and len(positions) == 1:
        return value
    if isinstance(value, str | Image.Image | torch.Generator):
        return [value] * len(positions)
    if not isinstance(value, list) and getattr(value, "ndim", 0) < (4 if name in _IMAGES else 1):
        return value
    if not len(value) or count % len(value):
        raise InputError(
            f"{name} has {len(value)} items, but the call asks for {count} outputs. Give as many."
        )
    rows = [position * len(value) // count for position in positions]
    return [value[row] for row in rows] if isinstance(value, list) else value[rows]


def _joined(pieces: Sequence[Any], count: int) -> object:
    """Join one field of the batches' results, and drop the repeats that filled up the last batch."""
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat(list(pieces))[:count]
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)[:count]
    return list(chain(*pieces))[:count] if isinstance(pieces[0], list) else pieces[0]
