"""The doctor's checks under torchrun: each collective's result, against values that a rank computes alone."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import onnx_ir as ir
import torch

from trtcmp._bundle.manifest import Plan
from trtcmp._bundle.signature import Signature, TensorSpec
from trtcmp._core.compiler.plans import compile_in_worker
from trtcmp._core.compiler.targets import choose_toolchain
from trtcmp._core.device import cuda
from trtcmp._core.graph.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    DOMAIN,
    OPERATOR,
    attributes,
    simulate_collective,
)
from trtcmp._core.graph.editing import DTYPES
from trtcmp._core.graph.files import save_graph
from trtcmp._leaves.doctor.doctor import Check
from trtcmp._leaves.ranks.process_group import ProcessGroup, Subgroup, joined
from trtcmp._runtime.tensorrt_engine import TensorRTEngine
from trtcmp._util import hardware
from trtcmp._util.errors import TrtcmpError
from trtcmp._util.files import digest

_OPERATIONS = (ALL_TO_ALL, ALL_GATHER, ALL_REDUCE)
_DTYPES = ("float16", "bfloat16")
_BLOCKS = (64, 1 << 21)  # values for each rank. NCCL takes another protocol for a large message.
_ROUNDS = 3  # with new values, so that a stale buffer shows
_REMEDY = (
    "Do not split over these GPUs. Update the driver and NCCL, and try NCCL_P2P_DISABLE=1. "
    "NCCL_DEBUG=INFO shows the links that it uses."
)

Collective = Callable[[torch.Tensor], torch.Tensor]


def examine_ranks() -> list[Check] | None:
    """Run the checks on every rank. Rank 0 returns them, and the others return None."""
    with joined() as group, group.watch.together():
        checks = list(_checks(group))
    return None if group.rank else checks


def _checks(group: ProcessGroup) -> Iterator[Check]:
    gpus = group.everyones(hardware.find_gpu() if cuda.available() else None)
    if (on_gpu := any(gpus)) and len({gpu.uuid for gpu in gpus if gpu}) < group.size:
        remedy = "Start no more ranks than there are GPUs, and check CUDA_VISIBLE_DEVICES."
        yield Check("ranks", "problem", f"{group.size} ranks do not have a GPU each", remedy)
        return
    group.connect(on_gpu=on_gpu)
    team, library = group.team(group.size), "NCCL" if on_gpu else "gloo"
    assert team is not None
    device = cuda.device() if on_gpu else torch.device("cpu")
    for operation in _OPERATIONS:
        run = partial(team.collective, operation)
        wrong = sum(_count_wrong(group, operation, run, dtype, device) for dtype in _DTYPES)
        yield _verdict(group, f"{library} {operation}", wrong)
    for operation in _OPERATIONS:
        name = f"TensorRT {operation}"
        yield (
            _check_plans(group, team, operation, name) if on_gpu else Check(name, "not checked", "needs GPUs")
        )


def _count_wrong(
    group: ProcessGroup, operation: str, run: Collective, dtype: str, device: torch.device
) -> int:
    """Return how many values this rank got wrong. It can work out what the others send from the seed."""
    count = 0
    for seed, block in enumerate(_BLOCKS * _ROUNDS):
        drawn = torch.randn(group.size, group.size, block, generator=torch.Generator().manual_seed(seed))
        drawn = drawn.round() if operation == ALL_REDUCE else drawn  # so that a sum is exact in any order
        sent = drawn.to(getattr(torch, dtype)).unbind()
        actual = run(sent[group.rank].to(device)).cpu()
        count += int((actual != simulate_collective(operation, sent)[group.rank]).sum())
    return count


def _verdict(group: ProcessGroup, name: str, wrong: int) -> Check:
    """Gather every rank's count of wrong values into one check."""
    if faults := [f"{count:,} on rank {rank}" for rank, count in enumerate(group.everyones(wrong)) if count]:
        return Check(name, "problem", f"wrong values: {', '.join(faults)}", _REMEDY)
    return Check(name, "ok", f"every value is right on {group.size} ranks, in FP16 and BF16")


def _check_plans(group: ProcessGroup, team: Subgroup, operation: str, name: str) -> Check:
    """Check the collective inside a TensorRT plan."""
    with tempfile.TemporaryDirectory(prefix="trtcmp-doctor-") as folder:
        plans, failure = {}, None
        try:
            plans = {dtype: compiled(Path(folder), operation, group.size, dtype) for dtype in _DTYPES}
        except TrtcmpError as error:
            failure = str(error)
        if failure := next(filter(None, group.everyones(failure)), None):
            return Check(name, "problem", failure, "Without it, only --cfg-parallel can use these GPUs.")
        wrong = 0
        for dtype, plan in plans.items():
            with closing(TensorRTEngine(*plan, communicator=team.communicator())) as engine:
                wrong += _count_wrong(group, operation, partial(_run, group, engine), dtype, cuda.device())
    return _verdict(group, name, wrong)


def _run(group: ProcessGroup, engine: TensorRTEngine, values: torch.Tensor) -> torch.Tensor:
    with group.watch.waiting():
        return engine.run({"values": values})["result"].cpu()


def compiled(folder: Path, operation: str, ranks: int, dtype: str) -> tuple[Path, Plan, Signature]:
    """Compile a plan that is one collective, and return the arguments that open it as an engine."""
    toolchain, onnx, path = choose_toolchain(), folder / f"{dtype}.onnx", folder / f"{dtype}.plan"
    toolchain.require_ranks(ranks)
    rows = {"values": ranks, "result": ranks * (ranks if operation == ALL_GATHER else 1)}
    values, result = (ir.val(name, DTYPES[dtype], [count, "block"]) for name, count in rows.items())
    node = ir.node(OPERATOR, [values], attributes(operation, ranks), domain=DOMAIN, outputs=[result])
    graph = ir.Graph([values], [result], nodes=[node], opset_imports={"": 20, DOMAIN: 1}, name=operation)
    save_graph(ir.Model(graph, ir_version=10), onnx)
    least, most = _BLOCKS
    inputs, outputs = (
        (
            TensorSpec(
                name=name, dtype=dtype, shape=(count, most), min_shape=(count, least), max_shape=(count, most)
            ),
        )
        for name, count in rows.items()
    )
    signature = Signature(inputs=inputs, outputs=outputs, constants={}, result={"tensor": "result"})
    compile_in_worker("Compiling", onnx, path, signature, toolchain, None)
    plan = Plan(path=path.name, key=digest("doctor", operation, ranks, dtype, toolchain), **dict(toolchain))
    return path, plan, signature
