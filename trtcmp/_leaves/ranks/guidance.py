"""Each guidance branch on a rank of its own, in a pipeline that knows nothing of ranks.

A batch that holds both branches is cut in two. Where a pipeline makes two calls, the first is sent away
and answered at once with a promise, so that the pipeline goes on to make the second.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import Signature
from trtcmp._core.loaders.source import rebuild_command
from trtcmp._core.pipelines.calls import batched_branches, noisy_input, rows_of
from trtcmp._runtime.engine import Tensors, unserved
from trtcmp._util.errors import InputError, StageError

Outputs = dict[str, torch.Tensor]
Taken = Callable[[Tensors], Outputs]  # from an engine's outputs to the pipeline's

# What a pipeline may do to its first answer without waiting for it. None of them writes in place.
_DEFERRED = frozenset(
    """__getitem__ __neg__ __radd__ __rmul__ __rsub__ add cat chunk clone contiguous div flatten float mul neg
    permute reshape split squeeze stack sub to transpose unbind unflatten unsqueeze view""".split()  # noqa: SIM905
)
_OF_SHAPES = frozenset(("__len__", "dim", "numel", "size", "shape", "dtype", "device", "ndim"))


class TwoTeams(Protocol):
    signature: Signature

    def run(self, inputs: Tensors) -> Outputs: ...
    def start(self, inputs: Tensors) -> None: ...
    def finish(self) -> Outputs: ...


class _Promise:
    """Tensors that are filled in when the answer comes, and what has been computed from them meanwhile."""

    def __init__(self, blanks: Outputs, arrive: Callable[[], Outputs], needed: Callable[[], None]) -> None:
        self._blanks, self._arrive, self.needed = blanks, arrive, needed
        self.tape: list[tuple[Callable[[], Any], Any]] | None = []  # None once it is kept
        self.outputs = tree_map_only(torch.Tensor, self.promised, blanks)

    def promised(self, tensor: torch.Tensor) -> torch.Tensor:
        result = tensor.as_subclass(_Promised)
        result.promise = self
        return result

    def keep(self) -> None:
        tape, self.tape = self.tape or [], None
        for name, tensor in self._arrive().items():
            if tensor.shape != self._blanks[name].shape:
                raise StageError("--cfg-parallel cannot foresee the shape of this denoiser's output.")
            self._blanks[name].copy_(tensor)
        for compute, results in tape:
            for held, value in zip(tree_leaves(results), tree_leaves(compute()), strict=True):
                held.copy_(value)


class _Promised(torch.Tensor):
    promise: _Promise

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function.__self__ if function.__name__ == "__get__" else function, "__name__", "")
        promises = (each.promise for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        waiting = None if name in _OF_SHAPES else next((p for p in promises if p.tape is not None), None)
        if waiting and (name not in _DEFERRED or "out" in (kwargs or {}) or _indexes(name, args)):
            waiting.needed()
        with torch._C.DisableTorchFunctionSubclass():
            deferred = waiting is not None and waiting.tape is not None

            def plain(tensor: torch.Tensor) -> torch.Tensor:
                """A deferred function must read the other tensors as they are now."""
                if isinstance(tensor, cls) and (not deferred or tensor.promise is waiting):
                    return tensor.as_subclass(torch.Tensor)
                return tensor.clone() if deferred else tensor

            own, named = tree_map_only(torch.Tensor, plain, (args, kwargs or {}))
            result = function(*own, **named)
            if waiting is None or waiting.tape is None:
                return result
            waiting.tape.append((lambda: function(*own, **named), result))
            return tree_map_only(torch.Tensor, waiting.promised, result)


def _indexes(name: str, args: Sequence[Any]) -> bool:
    return name == "__getitem__" and any(isinstance(each, _Promised) for each in tree_leaves(args[1]))


class Branches:
    """For one variant's open engines. Calls must not overlap."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._samples = bundle, 1
        self._promise: _Promise | None = None
        self._answers: dict[tuple[str, torch.Size], Outputs] = {}  # the last, by the shape of the latents
        self._paired = False  # whether this batch has had its branches on two teams

    @contextmanager
    def batch(self, samples: int) -> Iterator[None]:
        self._samples, self._paired = samples, False
        try:
            yield
        finally:
            self._settle()

    def _settle(self) -> None:
        """Take any answer that is on its way."""
        promise, self._promise = self._promise, None
        if promise:
            promise.keep()

    def answer(self, name: str, engine: TwoTeams, inputs: Tensors, taken: Taken, like: Taken) -> Outputs:
        """`like` is `taken` for outputs that are not real."""
        if self._promise:
            self._paired = True
            try:
                outputs = engine.run(inputs)
            finally:
                self._settle()
            return taken(outputs)
        if batched_branches(inputs, self._samples) > 1:
            return taken(self._in_halves(name, engine, inputs))
        engine.start(inputs)
        key = name, inputs[noisy_input(list(inputs))].shape
        early = None if key in self._answers else engine.finish()  # the first of a size shows its shape
        if early:
            self._answers[key] = {output: tensor.to("meta") for output, tensor in early.items()}
        blanks = like({n: torch.zeros_like(t, device="cpu") for n, t in self._answers[key].items()})
        self._promise = _Promise(blanks, lambda: taken(early or engine.finish()), self._needed)
        return self._promise.outputs

    def _needed(self) -> None:
        """Later steps may go without guidance, but the first must have it."""
        self._settle()
        if not self._paired:
            raise InputError(
                "--cfg-parallel needs two guidance branches, and this call has only one that can be found. "
                "Turn guidance on, with --guidance-scale and any --negative-prompt, or leave it out. "
                "A model with distilled guidance has one branch: see `trtcmp build --context-parallel`."
            )

    def _in_halves(self, name: str, engine: TwoTeams, inputs: Tensors) -> Outputs:
        theirs, ours = (rows_of(inputs, rows) for rows in (slice(self._samples), slice(self._samples, None)))
        specs = engine.signature.arguments
        if any(unserved(spec, tuple(half[spec.name].shape)) for half in (theirs, ours) for spec in specs):
            command = rebuild_command(self._bundle.manifest.source, self._bundle.root)
            raise InputError(
                f"--cfg-parallel gives each rank half of the {name}'s batch, which its engine does not "
                f"serve. To serve it: {command} --cfg-parallel --precision none"
            )
        self._paired = True
        engine.start(theirs)
        try:
            second = engine.run(ours)
        finally:
            first = engine.finish()
        return {output: torch.cat([first[output], tensor]) for output, tensor in second.items()}
