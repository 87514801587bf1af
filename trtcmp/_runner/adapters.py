"""Merging adapters into the weights of a variant that is open, and taking them out again."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import torch

from trtcmp._bundle.manifest import Lora
from trtcmp._core.errors import InputError, some
from trtcmp._engines.engine import Engines
from trtcmp._engines.memory import modules_of
from trtcmp._runner.spec import Spec
from trtcmp._runner.weights import EngineWeights, ModuleWeights, Weights
from trtcmp._sources.lora import Change, matched

Weighted = tuple[Change, float]  # one layer of an adapter, and its strength
_Place = tuple[str, str]  # a component, and a name in its state dict


class Adapters:
    def __init__(self, spec: Spec, pipeline: Any) -> None:
        self._spec, self._pipeline = spec, pipeline
        self._engines = {} if spec.whole else spec.variant.components
        self._weights: dict[str, Weights] = {}
        self._merged: Sequence[Weighted] = ()
        self._written: set[_Place] = set()  # the weights that may differ from the base
        self._torn = False  # whether they hold part of one set of adapters and part of another

    def read(self, loras: Iterable[Lora]) -> list[Weighted]:
        """Their layers, held in memory."""
        found = []
        for lora in loras:
            adapter = matched(lora, modules_of(self._pipeline), type(self._pipeline))
            if adapter.left_out:
                raise InputError(
                    f"The LoRA {lora.path} has {some(adapter.left_out)}, which this model lacks."
                )
            for change in adapter.changes:  # the file is mapped, and may be replaced
                change.layer.tensors = {role: t.clone() for role, t in change.layer.tensors.items()}
            found += [(change, lora.scale) for change in adapter.changes]
        return found

    def attach(self, engines: Engines) -> None:
        """Until now, only the components that run in PyTorch have changed."""
        for part, engine in engines.items():
            self._weights[part] = EngineWeights(self._spec.bundle, part, self._engines[part], engine)
        self._write(self._merged)

    def merge(self, layers: Sequence[Weighted]) -> None:
        """These take the place of those merged before, which stay if these are refused."""
        try:
            self._write(layers)
        except BaseException:
            with suppress(Exception):  # the next call tries again, and does not run unless it succeeds
                self.repair()
            raise
        self._merged = layers

    def repair(self) -> None:
        """Put back the adapters that were merged last, if a swap has stopped halfway."""
        if self._torn:
            self._write(self._merged)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        merged = self._merged
        self.merge(())
        try:
            yield
        finally:
            self.merge(merged)

    def close(self) -> None:
        """Leave the pipeline as it was. The engines are closed already."""
        self._written = {place for place in self._written if place[0] not in self._engines}
        self.merge(())

    @torch.no_grad()
    def _write(self, layers: Sequence[Weighted]) -> None:
        changing = self._changing(layers)
        self._torn = True
        for component, name in self._written - changing.keys():
            self._weights[component].restore(name)
        self._written = set(changing)
        difference = _differences(layers, self._weights)
        for (component, name), indices in changing.items():
            weights = self._weights[component]
            weights.write(name, sum((difference(index)[name] for index in indices), weights.base(name)))
        self._torn = False

    def _changing(self, layers: Sequence[Weighted]) -> dict[_Place, list[int]]:
        """Which of the layers change each weight."""
        changing, fixed = defaultdict(list), []
        for index, (change, strength) in enumerate(layers):
            if (part := change.component) not in self._weights and part not in self._engines:
                self._weights[part] = ModuleWeights(getattr(self._pipeline, part))
            if (weights := self._weights.get(part)) and any(map(weights.reads, change.slot.parts)):
                fixed += [f"{part}.{name}" for name in change.slot.parts if not weights.can_change(name)]
                for name in change.slot.parts if strength else ():
                    changing[part, name].append(index)
        if fixed:
            raise InputError(
                f"The adapter changes {some(fixed)}, which cannot be swapped: only the weights of Linear "
                "layers, and of 2-D convolutions over a multiple of 16 channels, can. "
                "Fuse it with `trtcmp build --lora`."
            )
        return changing


def _differences(
    layers: Sequence[Weighted], weights: dict[str, Weights]
) -> Callable[[int], dict[str, torch.Tensor]]:
    """What a layer adds to the base, as in PEFT. It may span several weights, which come in a row."""

    @lru_cache(maxsize=4)
    def difference(index: int) -> dict[str, torch.Tensor]:
        change, strength = layers[index]
        old = change.slot.join({name: weights[change.component].base(name) for name in change.slot.parts})
        return change.slot.split(change.layer.applied(change.target, old, strength) - old)

    return difference
