"""The files that --onnx and --plan name. They are opened first, so that a bad one is refused early."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Self

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import Component, Plan
from trtcmp._bundle.signature import Foreign, Port, Signature
from trtcmp._config.commands import BuildConfig
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._leaves.foreign.matching import match
from trtcmp._util import hardware
from trtcmp._util.console import announced
from trtcmp._util.errors import InputError, suggest
from trtcmp._util.files import digest, sha256
from trtcmp._util.worker import Worker, in_worker

if TYPE_CHECKING:
    from trtcmp._leaves.foreign import plan_file
else:
    plan_file = in_worker(import_module, "trtcmp._leaves.foreign.plan_file")


@dataclass(frozen=True)
class ForeignFile:
    """A graph or a plan of another tool's: one that was just given, or one that a bundle has stored."""

    path: Path
    label: str  # what messages call it
    digest: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    io: Mapping[str, str]  # the pairs of --io that concern it
    plan: Plan | None = None  # None for a graph
    stored: Foreign | None = None  # how it was matched before, if it comes from the bundle

    @classmethod
    def in_bundle(cls, bundle: Bundle, component: Component) -> Self:
        foreign, plan = component.foreign, None if component.has_graph else component.current_plan
        assert foreign is not None
        io = {
            binding.theirs: binding.ours + (f"*{binding.scale!r}" if binding.scale != 1 else "")
            for binding in (*foreign.outputs, *foreign.inputs)
        }
        label = plan.path if plan else component.onnx
        ports = foreign.input_ports, foreign.output_ports
        return cls(bundle.root / label, label, foreign.digest, *ports, io, plan, foreign)

    @property
    def is_stored(self) -> bool:
        return self.stored is not None

    def with_io(self, theirs: str, ours: str) -> Self:
        return replace(self, io={**self.io, theirs: ours})

    def matched(self, call: Signature) -> Foreign:
        """Match its tensors with the pipeline's call, or refuse it."""
        inputs, outputs = match(self.label, call, self.inputs, self.outputs, self.io)
        if (
            self.stored
            and not self.plan
            and ({*inputs}, {*outputs}) != ({*self.stored.inputs}, {*self.stored.outputs})
        ):
            raise InputError(f"The inputs of {self.label} would now have to be converted in another way.")
        return Foreign(
            digest=self.digest,
            is_plan=self.plan is not None,
            call=call.with_(weights=()),
            input_ports=self.inputs,
            output_ports=self.outputs,
            inputs=inputs,
            outputs=outputs,
        )


def open_files(config: BuildConfig, toolchain: Toolchain) -> dict[str, ForeignFile]:
    """Open the files that a build names, by component."""
    graphs, plans, io = config.onnx or {}, config.plan or {}, config.io or {}
    if both := graphs.keys() & plans.keys():
        raise InputError(f"{min(both)} is given as both --onnx and --plan. Give one, or make two variants.")
    files = {name.lower(): _open_graph(Path(path).expanduser()) for name, path in graphs.items()}
    files |= {name.lower(): _open_plan(Path(path).expanduser(), toolchain) for name, path in plans.items()}
    names = {component: [port.name for port in (*f.inputs, *f.outputs)] for component, f in files.items()}
    known = [name for its_names in names.values() for name in its_names]
    for theirs in io.keys() - known:
        raise InputError(
            f"--io names {theirs}, which is no input or output of these files. {suggest(theirs, known)}"
        )
    for component, file in files.items():
        its_io = {theirs: ours for theirs, ours in io.items() if theirs in names[component]}
        files[component] = replace(file, io=its_io, digest=digest(file.digest, its_io))
    return files


def _open_graph(path: Path) -> ForeignFile:
    from trtcmp._leaves.foreign import onnx_file

    model = onnx_file.read_onnx(path)
    onnx_file.refuse_custom_operators(model, path)
    hashes = [sha256(file) for file in (path, *onnx_file.data_files(model, path))]
    return ForeignFile(path.absolute(), str(path), digest(hashes), *onnx_file.ports(model, path), {})


def _open_plan(path: Path, toolchain: Toolchain) -> ForeignFile:
    if not path.is_file() or not path.stat().st_size:
        raise InputError(f"{path} is not a file, or is empty. Check the path.")
    if (gpu := hardware.find_gpu()) is None:
        raise InputError(
            f"{path} is a plan, which has no graph, so it can be matched and checked only on a GPU that "
            "it runs on, and there is none here. Build on that GPU, or give its graph as --onnx."
        )
    if toolchain.target != gpu.target:
        raise InputError(f"A plan is checked on this GPU, so give --target {gpu.target} with --plan.")
    with announced(title := f"Opening {path}"), Worker() as worker:
        plan, inputs, outputs = worker.call(title, plan_file.read_plan, path.absolute(), toolchain)
    return ForeignFile(path.absolute(), str(path), sha256(path), inputs, outputs, {}, plan)
