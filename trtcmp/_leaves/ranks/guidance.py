"""--cfg-parallel: each guidance branch on a team of ranks of its own, in a pipeline that knows nothing of it.

A batch that holds both branches is cut in two. Where a pipeline makes two calls, the first is sent away
and answered at once with a promise, so that the pipeline goes on to make the second.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, Self, cast

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import MAIN_DENOISERS
from trtcmp._bundle.signature import Signature, noisy_input
from trtcmp._core.loaders.source import rebuild_advice
from trtcmp._core.pipelines.calls import batched_branches, rows_of
from trtcmp._runtime.engine import Tensors, unserved
from trtcmp._runtime.steps import EngineCall, Hook, Proceed, Step
from trtcmp._util.errors import InputError, StageError

# What a pipeline may do to its first answer without waiting for it. None of them writes in place.
_DEFERRED = frozenset(
    """__getitem__ __neg__ __radd__ __rmul__ __rsub__ add cat chunk clone contiguous div flatten float mul neg
    permute reshape split squeeze stack sub to transpose unbind unflatten unsqueeze view""".split()  # noqa: SIM905
)
_METADATA = frozenset(("__len__", "dim", "numel", "size", "shape", "dtype", "device", "ndim"))


class TwoTeams(Protocol):
    """An engine that is open on two teams. `run` uses the first, and `start` and `finish` the second."""

    signature: Signature

    def run(self, inputs: Tensors) -> Tensors: ...
    def start(self, inputs: Tensors) -> None: ...
    def finish(self) -> Tensors: ...


class _Promise:
    """Blank tensors that are filled in when the outputs arrive, and what was computed from them meanwhile."""

    def __init__(self, blanks: Tensors, receive: Callable[[], Tensors], on_need: Callable[[], None]) -> None:
        """`on_need` is called when the pipeline cannot go on without the values. It must call `fulfil`."""
        self._blanks, self._receive, self.on_need = blanks, receive, on_need
        # Each operation to repeat on the real values, with the tensors that it gave. None once fulfilled.
        self.tape: list[tuple[Callable[[], object], object]] | None = []
        self.outputs = {name: self.promised(tensor) for name, tensor in blanks.items()}

    def promised(self, tensor: torch.Tensor) -> torch.Tensor:
        result = tensor.as_subclass(_Promised)
        result.promise = self
        return result

    def fulfil(self) -> None:
        tape, self.tape = self.tape or [], None
        for name, tensor in self._receive().items():
            if tensor.shape != self._blanks[name].shape:
                raise StageError("--cfg-parallel cannot foresee the shape of this denoiser's output.")
            self._blanks[name].copy_(tensor)
        for operation, results in tape:
            for placeholder, value in zip(tree_leaves(results), tree_leaves(operation()), strict=True):
                placeholder.copy_(value)


class _Promised(torch.Tensor):
    """A tensor whose values may be on their way. An operation on it is put on the tape, or waits for them."""

    promise: _Promise

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        name = getattr(function.__self__ if function.__name__ == "__get__" else function, "__name__", "")
        promises = (leaf.promise for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        waiting = None if name in _METADATA else next((p for p in promises if p.tape is not None), None)
        if waiting and (name not in _DEFERRED or "out" in (kwargs or {}) or _is_index(name, args)):
            waiting.on_need()
        with torch._C.DisableTorchFunctionSubclass():
            deferred = waiting is not None and waiting.tape is not None

            def plain(tensor: torch.Tensor) -> torch.Tensor:
                """Unwrap a promise. Copy other tensors, which a deferred operation must see as they are."""
                if isinstance(tensor, cls) and (not deferred or tensor.promise is waiting):
                    return tensor.as_subclass(torch.Tensor)
                return tensor.clone() if deferred else tensor

            plain_args, plain_kwargs = tree_map_only(torch.Tensor, plain, (args, kwargs or {}))
            operation = partial(function, *plain_args, **plain_kwargs)
            result = operation()
            if waiting is None or waiting.tape is None:
                return result
            waiting.tape.append((operation, result))
            return tree_map_only(torch.Tensor, waiting.promised, result)


def _is_index(name: str, args: Sequence[object]) -> bool:
    """Tell whether a promise is used as an index, so that the result's shape may depend on its values."""
    return name == "__getitem__" and any(isinstance(leaf, _Promised) for leaf in tree_leaves(args[1]))


class Branches(Hook):
    """Runs the two guidance branches of each step at once, on two teams. Calls must not overlap."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._promise: _Promise | None = None
        # Outputs with no values, by component and the latents' shape. A promise takes their shapes.
        self._templates: dict[tuple[str, torch.Size], Tensors] = {}

    @contextmanager
    def batch(self, samples: int) -> Iterator[Self]:
        self._samples = samples
        self._paired = False  # whether this batch has had its branches on two teams yet
        try:
            yield self
        finally:
            self._settle()

    def around_call(self, step: Step, call: EngineCall, proceed: Proceed) -> Tensors:
        if call.component not in MAIN_DENOISERS:
            return proceed(call)
        engine = cast(TwoTeams, call.engine)
        if self._promise:
            return proceed(replace(call, run=partial(self._second_branch, engine)))
        if batched_branches(call.inputs, self._samples) > 1:
            return proceed(replace(call, run=partial(self._in_halves, call.component, engine)))
        engine.start(call.inputs)
        key = call.component, call.inputs[noisy_input(list(call.inputs))].shape
        # The first call of a size has to wait, to learn the shapes of its outputs.
        early = None if key in self._templates else engine.finish()
        if early:
            self._templates[key] = {name: tensor.to("meta") for name, tensor in early.items()}
        blanks = {name: torch.zeros_like(t, device="cpu") for name, t in self._templates[key].items()}
        # The hooks within this one see the call only when its outputs arrive.
        arrival = replace(call, run=lambda inputs: early or engine.finish())
        self._promise = _Promise(call.for_pipeline(blanks), partial(proceed, arrival), self._on_need)
        return self._promise.outputs

    def _settle(self) -> None:
        """Wait for any outputs that are on their way."""
        promise, self._promise = self._promise, None
        if promise:
            promise.fulfil()

    def _on_need(self) -> None:
        """Handle a first call that no second follows. Later steps may lack guidance, but not the first."""
        self._settle()
        if not self._paired:
            raise InputError(
                "--cfg-parallel needs two guidance branches, and this call has only one that can be found. "
                "Turn guidance on, with --guidance-scale and any --negative-prompt, or leave it out. "
                "A model with distilled guidance has one branch: see `trtcmp build --context-parallel`."
            )

    def _second_branch(self, engine: TwoTeams, inputs: Tensors) -> Tensors:
        self._paired = True
        try:
            return engine.run(inputs)
        finally:
            self._settle()

    def _in_halves(self, component: str, engine: TwoTeams, inputs: Tensors) -> Tensors:
        remote, local = (rows_of(inputs, rows) for rows in (slice(self._samples), slice(self._samples, None)))
        specs = engine.signature.arguments
        if any(unserved(spec, tuple(half[spec.name].shape)) for half in (remote, local) for spec in specs):
            advice = rebuild_advice(self._bundle, None, cfg_parallel=True)
            raise InputError(
                f"--cfg-parallel gives each rank half of the {component}'s batch, which its engine does not "
                f"serve. To serve it: {advice}"
            )
        self._paired = True
        engine.start(remote)
        try:
            second = engine.run(local)
        finally:
            first = engine.finish()
        return {name: torch.cat([first[name], tensor]) for name, tensor in second.items()}
