"""Errors between tensors, by Polygraphy's comparator, and its results files."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from polygraphy.comparator import CosineSimilarityCompareFunc, IterationResult, RunResults, SnrCompareFunc
from polygraphy.logger import G_LOGGER

from trtcmp._diagnose.findings import Error
from trtcmp._files import atomic

SAVED_VALUES = 1024  # of each tensor. Whole ones would take 100 GB for a large model.

_SIDES = ("reference", "candidate")


def measure(wanted: np.ndarray, found: np.ndarray) -> Error | None:
    """None where the reference itself is not finite."""
    if not np.isfinite(wanted).all():
        return None
    if not np.isfinite(found).all():
        return Error(math.inf, math.nan, math.inf)
    # Both figures ignore scale, and Polygraphy squares in FP32.
    scale = max(float(np.abs(wanted).max(initial=0)), float(np.abs(found).max(initial=0))) or 1.0
    pair = [IterationResult({"tensor": array / np.float32(scale)}) for array in (wanted, found)]
    # Comparator.compare_accuracy would also sort both tensors, for a log that nobody sees.
    with G_LOGGER.verbosity():
        snr_db = SnrCompareFunc()(*pair)["tensor"].snr
        cosine = CosineSimilarityCompareFunc()(*pair)["tensor"].cosine_similarity
    return Error(10 ** (-snr_db / 20), cosine, float(np.abs(found - wanted).max(initial=0)))


@dataclass(frozen=True)
class Results:
    """Tensors of both sides, with one iteration for each call, for `polygraphy inspect data`."""

    calls: dict[int, tuple[dict[str, np.ndarray], dict[str, np.ndarray]]]

    @classmethod
    def empty(cls) -> "Results":
        return cls(defaultdict(lambda: ({}, {})))

    def add(self, call: int, name: str, wanted: np.ndarray, found: np.ndarray) -> None:
        # Drawn at random, since a stride would keep hitting the same channels.
        places = np.sort(
            np.random.default_rng(0).choice(wanted.size, min(wanted.size, SAVED_VALUES), replace=False)
        )
        for held, array in zip(self.calls[call], (wanted, found), strict=True):
            held[name] = array.copy() if array.size <= SAVED_VALUES else array.flat[places]

    def save(self, path: Path) -> None:
        results = RunResults()
        for position, side in enumerate(_SIDES):
            results.add([pair[position] for pair in self.calls.values()], runner_name=side)
        with atomic(path) as partial, G_LOGGER.verbosity():
            results.save(str(partial))
