"""Errors between tensors, by Polygraphy's comparator, and its results files."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from polygraphy.comparator import CosineSimilarityCompareFunc, IterationResult, RunResults, SnrCompareFunc
from polygraphy.logger import G_LOGGER

from trtcmp._core.files import atomic
from trtcmp._diagnose.findings import Error

SAVED_VALUES = 1024  # of each tensor. Whole ones would take 100 GB for a large model.

_SIDES = ("reference", "candidate")
_SQUARABLE = (1e-6, 1e12)  # peaks whose errors can be squared and summed in FP32, as Polygraphy does


def peak(tensor: torch.Tensor) -> float:
    """The largest magnitude, or NaN if there is one. Makes no copy."""
    return float(torch.maximum(tensor.amax(), -tensor.amin())) if tensor.numel() else 0.0


def measure(wanted: torch.Tensor, found: torch.Tensor) -> Error | None:
    """None where the reference itself is not finite."""
    peaks = peak(wanted), peak(found)
    if not math.isfinite(peaks[0]):
        return None
    if not math.isfinite(peaks[1]):
        return Error(math.inf, math.nan, math.inf)
    as_it_is = _SQUARABLE[0] < max(peaks) < _SQUARABLE[1] or not max(peaks)  # both figures ignore scale
    scaled = (tensor if as_it_is else tensor / max(peaks) for tensor in (wanted, found))
    pair = [IterationResult({"tensor": tensor.contiguous()}) for tensor in scaled]
    # Comparator.compare_accuracy would also sort both tensors, for a log that nobody sees.
    with G_LOGGER.verbosity():
        snr_db = SnrCompareFunc()(*pair)["tensor"].snr
        cosine = CosineSimilarityCompareFunc()(*pair)["tensor"].cosine_similarity
    return Error(10 ** (-snr_db / 20), cosine, peak(found - wanted))


class Results:
    """Tensors of both sides, with one iteration for each call, for `polygraphy inspect data`."""

    def __init__(self) -> None:
        self.calls: dict[int, tuple[dict[str, np.ndarray], ...]] = defaultdict(lambda: ({}, {}))

    def add(self, call: int, name: str, wanted: torch.Tensor, found: torch.Tensor) -> None:
        # Drawn at random, since a stride would keep hitting the same channels.
        size = wanted.numel()
        places = np.sort(np.random.default_rng(0).choice(size, min(size, SAVED_VALUES), replace=False))
        for held, tensor in zip(self.calls[call], (wanted, found), strict=True):
            values = tensor.take(torch.from_numpy(places).to(tensor.device)).cpu().numpy()
            held[name] = values.reshape(tensor.shape) if size <= SAVED_VALUES else values

    def save(self, path: Path) -> None:
        results = RunResults()
        for position, side in enumerate(_SIDES):
            results.add([pair[position] for pair in self.calls.values()], runner_name=side)
        with atomic(path) as partial, G_LOGGER.verbosity():
            results.save(str(partial))
