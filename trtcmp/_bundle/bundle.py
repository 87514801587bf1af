"""Opening a bundle, and checking its files against the manifest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from trtcmp._bundle.manifest import FORMAT_VERSION, PIPELINE_FOLDER, Manifest, Packed, Variant
from trtcmp._bundle.migration import MIGRATIONS
from trtcmp._bundle.model_ref import ModelLocation, ModelRef
from trtcmp._config.sampling import Sampling, flag
from trtcmp._util.errors import InputError, choose
from trtcmp._util.files import sha256
from trtcmp._util.records import read_stored

MANIFEST = "manifest.json"
WORK = ".trtcmp"  # the lock, finished stages that wait for the rest, and the journal of a commit
JOURNAL = "commit.json"
_MAX_MANIFEST_BYTES = 256 << 20


@dataclass(frozen=True)
class Bundle:
    root: Path
    manifest: Manifest
    staged: Mapping[str, Path] = field(default_factory=dict)  # where files are that wait for a commit

    def variant(self, name: str) -> tuple[str, Variant]:
        found = choose(f"variant of {self.root}:", name, self.manifest.variants)
        return found, self.manifest.variants[found]

    @property
    def sampling(self) -> Sampling:
        """What `build` was given, with a pack's own copies of the pictures.

        A blank one takes the place of each that a pack withholds. It selects the pipeline for the task and
        can warm it up, but nobody should see what comes of it: see `refuse_blanks`.
        """
        copies = {name: self.file(path) for name, path in self.manifest.packed.inputs.items()}
        blanks = {name: _blank(*size) for name, size in self.manifest.packed.withheld_pictures.items()}
        return self.manifest.sampling.with_files(copies | blanks)

    def refuse_blanks(self, sampling: Sampling) -> None:
        blanks = {_blank(*size) for size in self.manifest.packed.withheld_pictures.values()}
        files = sampling.files() if blanks else {}
        if lacking := {flag(name.rstrip("_0123456789")) for name, path in files.items() if path in blanks}:
            raise InputError(
                f"{self.root} was packed without the pictures that it was built with. "
                f"Give your own as {' and '.join(sorted(lacking))}."
            )

    def host_source(self) -> ModelRef:
        """Where the components that are not engines come from: the bundle, if it is self-contained."""
        source, own = self.manifest.source, self.manifest.packed.pipeline
        if not own:
            return source
        for relative in own:
            self.file(relative)
        return copy_in(self.root / PIPELINE_FOLDER, source)

    def fault(self, relative: str) -> str | None:
        """What is wrong with one of the bundle's files, if anything."""
        path, listed = inside(self.root, relative), self.manifest.files.get(relative)
        if listed is None:
            return "has no hash in the manifest"
        if not path.is_file():
            return "is missing"
        if (size := path.stat().st_size) != listed.bytes:
            return f"is {'truncated' if size < listed.bytes else 'altered'}: {size} bytes, not {listed.bytes}"
        return None if sha256(path) == listed.sha256 else "is altered: its hash is not the manifest's"

    def file(self, relative: str) -> Path:
        """The path of a file that has been checked against its hash."""
        if relative in self.staged:
            return self.staged[relative]
        if self.manifest.packed.slim and relative not in self.manifest.files:
            raise InputError(
                f"{self.root} is a slim bundle, without {relative}: it runs only as plans, on their GPU. "
                "For anything else, use the bundle that it was packed from."
            )
        if fault := self.fault(relative):
            remedy = "Run `trtcmp build` again to restore it."
            if self.manifest.packed != Packed():
                remedy = "Copy the bundle again, or run `trtcmp pack` again."
            raise InputError(f"{self.root / relative} {fault}. {remedy}")
        return self.root / relative


@cache
def _scratch() -> TemporaryDirectory[str]:
    """A folder that lasts as long as the process."""
    return TemporaryDirectory(prefix="trtcmp-")


@cache
def _blank(width: int, height: int) -> Path:
    from PIL import Image

    Image.new("1", (width, height), 1).save(path := Path(_scratch().name, f"blank-{width}x{height}.png"))
    return path


def copy_in(folder: Path, source: ModelRef) -> ModelRef:
    """A pack's copy of `source`. What diffusers cannot save with a pipeline is added to it again."""
    copy = ModelRef(
        model=str(folder), kind="folder", digest=source.digest, pipeline_class=source.pipeline_class
    )
    if source.ip_adapter:
        file = str(folder / "added/ip_adapter.safetensors")
        copy = copy.with_(ip_adapter=ModelLocation(model=file, kind="file", digest=""))
    if len(source.controlnets) > 1:
        nets = {
            name: ModelLocation(model=str(folder / "added" / name), kind="folder", digest="")
            for name in source.controlnets
        }
        copy = copy.with_(controlnets=nets)
    return copy


def inside(root: Path, relative: str) -> Path:
    path = root / relative
    if Path(relative).is_absolute() or not path.resolve().is_relative_to(root.resolve()):
        raise InputError(f"{root / MANIFEST} names {relative!r}, which is outside the bundle.")
    return path


def open_bundle(folder: str | Path) -> Bundle:
    root = Path(folder).expanduser()
    path = root / MANIFEST
    if (root / WORK / JOURNAL).exists():
        raise InputError(f"A build of {root} has not finished. Wait for it, or run it again.")
    if not path.is_file():
        raise InputError(f"{root} is not a bundle: it has no {MANIFEST}. Make one with `trtcmp build`.")
    manifest = read_stored(Manifest, path, FORMAT_VERSION, _MAX_MANIFEST_BYTES, MIGRATIONS)
    for relative in {*manifest.files, *manifest.paths()}:
        inside(root, relative)
    return Bundle(root, manifest)
