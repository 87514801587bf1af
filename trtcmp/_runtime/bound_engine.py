"""An engine for another tool's plan, whose tensors have other names, ranks or scales than the pipeline's."""

import torch

from trtcmp._bundle.signature import Binding, Foreign, noisy_input
from trtcmp._runtime.engine import Engine, Tensors


class BoundEngine:
    """An `Engine` that converts the tensors of each call, as `foreign` binds them, around another."""

    def __init__(self, engine: Engine, foreign: Foreign) -> None:
        self._engine, self._foreign = engine, foreign
        self.signature, self.device, self.weights = foreign.typed_call, engine.device, engine.weights
        self.memory_bytes, self.streamed_bytes = engine.memory_bytes, engine.streamed_bytes
        self.uncapturable = engine.uncapturable

    def run(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        return self._ours(self._engine.run(self._theirs(inputs)))

    def enqueue(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        return self._ours(self._engine.enqueue(self._theirs(inputs)))

    def close(self) -> None:
        self._engine.close()

    def _theirs(self, inputs: Tensors) -> Tensors:
        batch, converted = len(inputs[noisy_input(list(inputs))]), {}
        for binding in self._foreign.inputs:
            tensor = inputs[binding.ours]
            if binding.rows != "same":
                tensor = tensor[:1] if binding.rows == "first" else tensor.expand(batch)
            if binding.scale != 1:
                tensor = tensor.float() * binding.scale
                tensor = tensor if "float" in binding.dtype else tensor.round()
            converted[binding.theirs] = _reshaped(tensor, binding)
        return converted

    def _ours(self, outputs: Tensors) -> dict[str, torch.Tensor]:
        return {
            binding.ours: _reshaped(outputs[binding.theirs], binding) for binding in self._foreign.outputs
        }


def _reshaped(tensor: torch.Tensor, binding: Binding) -> torch.Tensor:
    return tensor.reshape([1 if axis is None else tensor.shape[axis] for axis in binding.axes])
