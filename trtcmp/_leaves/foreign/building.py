"""The part of a build that makes, or keeps, the variants whose files other tools built."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

from trtcmp._build.graphs import GraphBuilder
from trtcmp._bundle.manifest import REFERENCE, Component, ExportConfig, Variant
from trtcmp._bundle.signature import Signature
from trtcmp._bundle.update import Update
from trtcmp._config.precisions import NAMES
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._leaves.foreign.files import ForeignFile
from trtcmp._util.console import announced, say
from trtcmp._util.errors import InputError, suggest
from trtcmp._util.store import Stage
from trtcmp._util.worker import in_worker

if TYPE_CHECKING:
    from trtcmp._leaves.foreign import importing
else:
    importing = in_worker(import_module, "trtcmp._leaves.foreign.importing")

# From the place in the bundle, a file's digest, and the key of the reference's graph.
_IMPORT: Stage[tuple[str, str, str], Component] = Stage("import", Component, max_bytes=inf)


class ForeignVariants:
    """The foreign variants of a build: those that the bundle has, and the one that it is given."""

    def __init__(
        self, update: Update, given: Mapping[str, Mapping[str, ForeignFile]], replaced: set[str]
    ) -> None:
        """`given` has the new files by variant and component. The `replaced` variants are not kept."""
        self._update, self.files = update, dict[str, dict[str, ForeignFile]]()
        for name, variant in update.previous.manifest.variants.items() if update.previous else ():
            if update.previous and variant.is_foreign and name not in replaced:
                self.files[name] = {
                    component_name: ForeignFile.in_bundle(update.previous, component)
                    for component_name, component in variant.own_components().items()
                    if component.onnx.startswith(f"{name}/")
                }
        for name, files in given.items():
            self.files[name] = self.files.get(name, {}) | dict(files)
        self.files = {name: files for name, files in self.files.items() if files}

    def check_layout(self, layout: ExportConfig) -> None:
        for name, files in self.files.items() if layout.swap_lora else ():
            with _keeping(name, next(iter(files.values()))):
                raise InputError(
                    "Another tool's engine has its weights compiled in, so it cannot have --swap-lora."
                )

    def check_calls(self, calls: Mapping[str, Signature]) -> None:
        """Refuse a file that does not match its component's call."""
        for name, files in self.files.items():
            for component, file in files.items():
                with _keeping(name, file):
                    if component not in calls:
                        raise InputError(
                            f"{file.label} is given for {component}, which is not being built: see "
                            f"--components. {suggest(component, calls)}"
                        )
                    file.matched(calls[component])

    def variant(self, name: str, builder: GraphBuilder, reference: Variant, toolchain: Toolchain) -> Variant:
        """Make a variant of its foreign files, and the reference's graphs for the other components."""
        self.check_calls(
            {component: graph.call_signature for component, graph in reference.components.items()}
        )
        own = {}
        for component, file in self.files[name].items():
            with _keeping(name, file):
                own[component] = self._component(
                    name, component, file, builder, reference.components[component]
                )
            if not file.is_stored and own[component].has_graph:
                toolchain.require(filter(None, [own[component].dtype, own[component].precision]))
        first = next(own[component] for component in reference.components if component in own)
        return Variant(
            precision=first.precision or NAMES[first.dtype],
            components=reference.components | own,
            parent=REFERENCE,
            parent_key=reference.key,
        )

    def _component(
        self, variant: str, name: str, file: ForeignFile, builder: GraphBuilder, reference: Component
    ) -> Component:
        """Take a file in, unless the bundle has done so already for this very reference."""
        update, stem = self._update, f"{variant}/{name}"
        old = update.previous_component(variant, name)
        is_intact = old is not None and update.intact(*_own_paths(old))
        if file.is_stored and not is_intact:
            raise InputError(f"{file.label} is damaged, and trtcmp cannot make it again.")
        key = _IMPORT.key(args := (stem, file.digest, reference.key))
        if old and old.key == key and is_intact and not update.force:
            say(f"Reusing {_own_paths(old)[0]}")
            return old
        info = builder.recording.recorded[name]
        work = partial(
            importing.import_file, file, reference.call_signature, info, update.locate(info.controls)
        )

        def take_in(folder: Path) -> Component:
            with announced(title := f"Checking {file.label} against PyTorch"):
                return builder.worker.call(title, work, stem, key, folder)

        entry = update.store.run(_IMPORT, args, take_in)
        for relative in _own_paths(entry.result):
            update.add(relative, entry.folder / Path(relative).name)
        _say_how_matched(file, entry.result)
        return entry.result


def _own_paths(component: Component) -> list[str]:
    """Return the files that came from the other tool."""
    return component.graph_paths() or component.plan_paths()


def _say_how_matched(file: ForeignFile, component: Component) -> None:
    """Tell the user of each tensor whose name differs, and of those that were left without a partner."""
    foreign = component.foreign
    assert foreign is not None
    bindings = (*foreign.inputs, *foreign.outputs)
    if renamed := [
        f"{binding.theirs}={binding.ours}" for binding in bindings if binding.theirs != binding.ours
    ]:
        say(f"Matched the tensors of {file.label} as {', '.join(renamed)}")
    if unread := [
        spec.name for spec in foreign.call.inputs if spec.name not in {b.ours for b in foreign.inputs}
    ]:
        say(f"{file.label} does not take the pipeline's {', '.join(unread)}")
    if unused := [port.name for port in file.outputs if port.name not in {b.theirs for b in foreign.outputs}]:
        say(f"The pipeline does not use these outputs of {file.label}: {', '.join(unused)}")


@contextmanager
def _keeping(variant: str, file: ForeignFile) -> Iterator[None]:
    """If the block refuses a file that the bundle already has, say what to do about its variant."""
    try:
        yield
    except InputError as error:
        if not file.is_stored:
            raise
        flag = "plan" if file.plan else "onnx"
        raise InputError(
            f"The variant {variant} cannot be kept. {error} Give --name {variant} with a new --{flag}, or "
            f"remove that variant with --reset {flag}."
        ) from None
