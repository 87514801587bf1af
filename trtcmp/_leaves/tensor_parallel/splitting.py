"""Writes the graph of each rank from a finished graph, and checks that together they compute the same."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import TorchTensor

from trtcmp._bundle.calls import load_group
from trtcmp._bundle.manifest import Component, Split, WeightSlice, rank_name
from trtcmp._bundle.signature import RANK
from trtcmp._core.device.memory import on_best_device
from trtcmp._core.graph.editing import tensor_of
from trtcmp._core.graph.evaluation import Evaluator, Values, run_together
from trtcmp._core.graph.files import load_graph, save_graph
from trtcmp._core.graph.weight_inputs import weight_inputs
from trtcmp._leaves.tensor_parallel.rank_graph import RankGraph
from trtcmp._leaves.tensor_parallel.sharding import Decisions, Observed, shard
from trtcmp._leaves.tensor_parallel.weights import is_partial_sum, share_of
from trtcmp._runtime.engine import Tensors, relative_l2
from trtcmp._runtime.engine_weights import StoredWeights
from trtcmp._util.errors import InputError, StageError

_LONGEST_SHAPE = 16
_FP32_NOISE = 1e-3
# Ranks round a quantized layer's input anew, which can put them 1.4 times its own error away.
_MULTIPLE_OF_QUANTIZATION_ERROR = 3


class _Observer(Evaluator):
    """Runs a graph, and notes the shape of each value that it reads or computes."""

    def __init__(self, model: ir.Model, device: torch.device, observed: Observed) -> None:
        super().__init__(model, device)
        self._observed = observed

    def read(self, value: ir.Value, computed: Values) -> torch.Tensor:
        return self._noted(value, super().read(value, computed))

    def run_step(self, step: ir.Node, computed: Values) -> list[torch.Tensor]:
        return list(map(self._noted, step.outputs, super().run_step(step, computed)))

    def _noted(self, value: ir.Value, tensor: torch.Tensor) -> torch.Tensor:
        self._observed.shapes[str(value.name)] = tuple(tensor.shape)
        if tensor.dtype == torch.int64 and tensor.numel() <= _LONGEST_SHAPE:
            self._observed.integers[str(value.name)] = tensor.flatten().tolist()
        return tensor


def split_weights(
    whole: Component,
    onnx: Path,
    macs: dict[str, int],
    golden_calls: Path,
    ranks: int,
    stem: str,
    key: str,
    folder: Path,
) -> Component:
    """Write the graphs in `folder`, and return the first rank's component, with the others' as its parts.

    `whole` is now at `onnx`, and `macs` are its layers'. `stem` is VARIANT/COMPONENT.
    """
    inputs, observed, decisions = load_group(golden_calls, "0/input"), Observed(), Decisions()
    team_size = whole.ranks * ranks

    def answer(paths: list[Path], observed: Observed, device: torch.device) -> Tensors:
        evaluators = [_Observer(load_graph(path), device, observed) for path in paths]
        shares = (place * whole.ranks // len(paths) for place in range(len(paths)))
        return run_together(evaluators, [{**inputs, RANK: torch.tensor([share])} for share in shares])

    unsplit = on_best_device("the unsplit graph", partial(answer, [onnx] * whole.ranks, observed))
    components = []
    for place in range(team_size):
        rank = RankGraph(model := load_graph(onnx), place, ranks, team_size)
        shard(rank, observed, decisions)
        if not rank.shares:
            raise InputError(f"--tensor-parallel {ranks} finds no layer of {whole.onnx} to split.")
        _keep_shares(model, onnx, rank.slices)
        path = f"{stem}.{rank_name(place)}.onnx"
        save_graph(model, folder / Path(path).name)
        swapped = weight_inputs(model.graph) if whole.signature.weights else ()
        components.append(
            whole.with_(
                onnx=path,
                data=f"{path}.data",
                key=f"{key}.{place}",
                signature=whole.signature.with_(weights=swapped),
                split=_with_reductions(whole, ranks, rank.reduced_values),
                macs={name: round(count * rank.shares.get(name, 1)) for name, count in macs.items()},
                slices=rank.slices if swapped else {},
            )
        )
    paths = [folder / Path(component.onnx).name for component in components]
    error = relative_l2(on_best_device("the ranks' graphs", partial(answer, paths, Observed())), unsplit)
    own_error = relative_l2(unsplit, load_group(golden_calls, "0/output")) if whole.precision else 0
    if not error <= (allowed := _FP32_NOISE + _MULTIPLE_OF_QUANTIZATION_ERROR * own_error):
        raise StageError(
            f"The ranks' graphs differ from {whole.onnx} by {error:.3g} (relative L2), where {allowed:.3g} "
            "is allowed. Leave --tensor-parallel out for this model."
        )
    parts = {rank_name(place): component for place, component in enumerate(components) if place}
    return components[0].with_(parts=parts, checks=whole.checks | {"ranks_relative_l2": error})


def _keep_shares(model: ir.Model, onnx: Path, slices: dict[str, WeightSlice]) -> None:
    """Replace each weight with the rank's share of it, which is read only as it is written."""
    stored = StoredWeights(onnx)

    def share(name: str, whole: ir.TensorProtocol) -> ir.TensorProtocol:
        if whole.dtype != ir.DataType.FLOAT4E2M1:
            return TorchTensor(share_of(name, stored, slices))
        indices = np.concatenate([np.arange(*bounds) for bounds in slices[name].ranges])
        return ir.Tensor(whole.numpy().take(indices, slices[name].axis))  # PyTorch cannot hold these

    for name, value in model.graph.initializers.items():
        whole, shape = tensor_of(value), list(tensor_of(value).shape.numpy())
        if kept := slices.get(name):
            shape[kept.axis] = sum(end - start for start, end in kept.ranges)
        if kept or is_partial_sum(name, slices):
            value.const_value = ir.LazyTensor(partial(share, name, whole), whole.dtype, ir.Shape(shape))
            value.shape = ir.Shape(shape)
    RemoveUnusedNodesPass()(model)


def _with_reductions(whole: Component, ranks: int, reduced_values: int) -> Split:
    """Count the traffic. In an all-reduce, the ranks together send a tensor 2 * (ranks - 1) times."""
    split = whole.split or Split(ranks=1, exchanged_bytes=0, input_bytes=whole.signature.input_bytes)
    sent = 2 * (ranks - 1) * reduced_values * getattr(torch, whole.dtype).itemsize * split.ranks
    return split.with_(
        ranks=split.ranks * ranks, tensor_ranks=ranks, exchanged_bytes=split.exchanged_bytes + sent
    )
