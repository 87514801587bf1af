"""Opens a bundle, and checks its files against the manifest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from trtcmp._bundle.manifest import FORMAT_VERSION, PIPELINE_FOLDER, Manifest, Variant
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
    """A bundle's folder and its manifest."""

    root: Path
    manifest: Manifest
    staged: Mapping[str, Path] = field(default_factory=dict)  # the paths of files that await a commit

    def variant(self, name: str) -> tuple[str, Variant]:
        """Look a variant up by the name that a user typed, and return its exact name with it."""
        exact_name = choose(f"variant of {self.root}:", name, self.manifest.variants)
        return exact_name, self.manifest.variants[exact_name]

    @property
    def sampling(self) -> Sampling:
        """The sampling that `build` was given, with a pack's own copies of the images.

        A blank image takes the place of each that a pack withholds. It selects the pipeline for the task and
        can warm it up, but nobody should see what comes of it: see `refuse_blanks`.
        """
        copies = {name: self.file(path) for name, path in self.manifest.packed.inputs.items()}
        blanks = {name: _blank(*size) for name, size in self.manifest.packed.withheld_pictures.items()}
        return self.manifest.sampling.with_files(copies | blanks)

    def refuse_blanks(self, sampling: Sampling) -> None:
        """Refuse a sampling that still holds a blank in place of an image that the pack withheld."""
        blanks = {_blank(*size) for size in self.manifest.packed.withheld_pictures.values()}
        files = sampling.files() if blanks else {}
        if flags := {flag(name.rstrip("_0123456789")) for name, path in files.items() if path in blanks}:
            raise InputError(
                f"{self.root} was packed without the images that it was built with. "
                f"Give your own as {' and '.join(sorted(flags))}."
            )

    def host_source(self) -> ModelRef:
        """Return the model that supplies the components without engines: a pack's copy, or the source."""
        source, copied_files = self.manifest.source, self.manifest.packed.pipeline
        if not copied_files:
            return source
        for relative in copied_files:
            self.file(relative)
        return packed_source(self.root / PIPELINE_FOLDER, source)

    def fault(self, relative: str) -> str | None:
        """Say what is wrong with one of the bundle's files, or return None if it is intact."""
        path, listed = inside(self.root, relative), self.manifest.files.get(relative)
        if listed is None:
            return "has no hash in the manifest"
        if not path.is_file():
            return "is missing"
        if (size := path.stat().st_size) != listed.bytes:
            return f"is {'truncated' if size < listed.bytes else 'altered'}: {size} bytes, not {listed.bytes}"
        return None if sha256(path) == listed.sha256 else "is altered: its hash is not the manifest's"

    def file(self, relative: str) -> Path:
        """Return the path of one of the bundle's files, after checking it against its hash."""
        if relative in self.staged:
            return self.staged[relative]
        if self.manifest.packed.slim and relative not in self.manifest.files:
            raise InputError(
                f"{self.root} is a slim bundle, without {relative}: it runs only as plans, on their GPU. "
                "For anything else, use the bundle that it was packed from."
            )
        if fault := self.fault(relative):
            remedy = "Build into the bundle again to restore it. That keeps its options."
            if self.manifest.is_pack:
                remedy = "Copy the bundle again, or pack it again into a new folder."
            raise InputError(f"{self.root / relative} {fault}. {remedy}")
        return self.root / relative


@cache
def _scratch() -> TemporaryDirectory[str]:
    """Return a folder that lasts as long as the process."""
    return TemporaryDirectory(prefix="trtcmp-")


@cache
def _blank(width: int, height: int) -> Path:
    """Return the path of a white image of this size."""
    from PIL import Image

    Image.new("1", (width, height), 1).save(path := Path(_scratch().name, f"blank-{width}x{height}.png"))
    return path


def packed_source(folder: Path, source: ModelRef) -> ModelRef:
    """Describe a pack's copy of `source` in `folder`.

    diffusers cannot save an IP-Adapter or several ControlNets with a pipeline, so those lie beside it.
    """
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
    """Return the path of a file that a manifest names, and refuse one that is outside the bundle."""
    path = root / relative
    if Path(relative).is_absolute() or not path.resolve().is_relative_to(root.resolve()):
        raise InputError(f"{root / MANIFEST} names {relative!r}, which is outside the bundle.")
    return path


def open_bundle(folder: str | Path) -> Bundle:
    """Read a bundle's manifest. Its files are checked later, when they are used."""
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
