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
from trtcmp._core.pipelines.conditioning import shared_pictures
from trtcmp._core.pipelines.family import Arguments
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError

_PICTURES = ("image", "mask_image", "control_image")


def in_batches(
    pipeline: Pipeline,
    arguments: Arguments,
    served: tuple[int, int],
    call: Callable[[Arguments, Sequence[int]], Any],
) -> Any:
    """`call` gets a batch's arguments and its outputs' places. A short batch repeats its last output."""
    (least, most), count = served, _count(arguments)
    if least <= count <= most or count < 1:
        return call(arguments, range(count))
    given = tree_leaves(arguments.get("generator") or torch.default_generator)
    states = [generator.get_state() for generator in given]
    shared = {name: arguments[name] for name in shared_pictures(pipeline) if name in arguments}
    own = {name: value for name, value in arguments.items() if name not in shared}
    try:
        return _split(own, count, least, most, lambda batch, places: call(batch | shared, places))
    except InputError as refusal:  # with guidance turned on or off, the call may fit the engines as it is
        for generator, state in zip(given, states, strict=True):
            generator.set_state(state)
        with suppress(InputError, ValueError):  # diffusers refuses with the latter
            return call(arguments, range(count))
        raise refusal


def _split(arguments: Arguments, count: int, least: int, most: int, call: Callable[..., Any]) -> Any:
    results = []
    for start in range(0, count, most):
        places = list(range(start, min(start + most, count)))
        spares = max(least - len(places), 0)
        places += places[-1:] * spares
        batch = {name: _taken(name, value, places, count) for name, value in arguments.items()}
        if spares and (generators := batch.get("generator")):  # or a spare would draw the last output's noise
            generators[-spares:] = [torch.Generator(generators[0].device)] * spares
        results.append(call(batch, places))
    if isinstance(first := results[0], tuple):
        return tuple(_joined(parts, count) for parts in zip(*results, strict=True))
    return replace(first, **{name: _joined([each[name] for each in results], count) for name in first})


def _count(arguments: Arguments) -> int:
    prompts = arguments.get("prompt") or arguments.get("prompt_embeds")
    if prompts is None:
        return arguments.get("batch_size") or 1
    each = next(filter(None, map(arguments.get, PER_PROMPT)), 1)
    return each * (1 if isinstance(prompts, str) else len(prompts))


def _taken(name: str, value: Any, places: Sequence[int], count: int) -> Any:
    """An argument for those of `count` outputs. It may have one item, one for each prompt or one for each."""
    if name in (*PER_PROMPT, "batch_size"):
        return len(places) if name == "batch_size" else 1
    if "prompt" not in name and name not in (*_PICTURES, "latents", "generator"):
        return value
    if isinstance(value, Image.Image) and len(places) == 1:
        return value
    if isinstance(value, str | Image.Image | torch.Generator):
        return [value] * len(places)
    if not isinstance(value, list) and getattr(value, "ndim", 0) < (4 if name in _PICTURES else 1):
        return value
    if not len(value) or count % len(value):
        raise InputError(
            f"{name} has {len(value)} items, but the call asks for {count} outputs. Give as many."
        )
    rows = [place * len(value) // count for place in places]
    return [value[row] for row in rows] if isinstance(value, list) else value[rows]


def _joined(parts: Sequence[Any], count: int) -> Any:
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(list(parts))[:count]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)[:count]
    return list(chain(*parts))[:count] if isinstance(parts[0], list) else parts[0]
