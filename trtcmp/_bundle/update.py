"""Changes a bundle so that a failure at any point leaves either the old one or the new one intact.

Stages write into a store inside the bundle's folder, where a rerun finds those that finished. Nothing in the
bundle itself changes until `commit`, which writes its renames in a journal before it makes them.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trtcmp._bundle.bundle import JOURNAL, MANIFEST, WORK, Bundle, inside, open_bundle
from trtcmp._bundle.manifest import Component, File, Manifest
from trtcmp._util.errors import InputError
from trtcmp._util.files import is_taken, locked, remember_sha256, require_writable, sha256, write_text
from trtcmp._util.store import Store


class Update:
    """One change to a bundle. `previous` is the bundle as it was, or None for a new one."""

    def __init__(self, root: Path, force: bool, is_build: bool) -> None:
        self.root, self.force = root, force
        # A build's commit outdates all that was staged. Another's leaves an interrupted build its work.
        self._staging = root / WORK / ("staging" if is_build else "staging/additions")
        self.store = Store(self._staging)
        self._added: dict[str, Path] = {}
        _finish_commit(root)
        self.previous = open_bundle(root) if (root / MANIFEST).exists() else None
        if force:
            self.empty_store()

    def previous_component(self, variant: str, name: str) -> Component | None:
        """Return what the bundle had in a variant's place for a component, if anything."""
        old = self.previous.manifest.variants.get(variant) if self.previous else None
        return old.components.get(name) if old else None

    def intact(self, *paths: str) -> bool:
        """Return whether these files of the previous bundle are unaltered, so that they can be kept."""
        return self.previous is not None and not any(map(self.previous.fault, paths))

    def write(self, relative: str, content: bytes) -> None:
        """Have the commit put a small file with this content into the bundle."""
        (staged := self._staging / "files" / relative).parent.mkdir(parents=True, exist_ok=True)
        staged.write_bytes(content)
        self.add(relative, staged)

    def add(self, relative: str, staged: Path) -> str:
        """Have the commit move a staged file into the bundle."""
        listed = self.previous is not None and relative in self.previous.manifest.files
        target = self.root / relative
        obstacle = target.parent if target.parent.is_file() else target
        if not listed and obstacle.exists():
            raise InputError(f"{obstacle} is in the way, and is not the bundle's. Move it.")
        staged.chmod(staged.parent.stat().st_mode & 0o666)  # safetensors writes for the owner alone
        self._added[relative] = staged
        return relative

    def locate(self, relative: str) -> Path:
        """Return where a file of the new bundle is now: in the store, or in the bundle already."""
        return self._added.get(relative) or inside(self.root, relative)

    def discard(self) -> None:
        """Forget the files that were added. The store keeps them."""
        self._added.clear()

    def empty_store(self) -> None:
        """Delete what the stages have made, once no rerun will need it."""
        shutil.rmtree(self._staging, ignore_errors=True)
        with suppress(OSError):
            (self.root / WORK / "staging").rmdir()

    def preview(self, manifest: Manifest) -> Bundle:
        """Return the bundle as a commit would make it, so that a variant can run before it is committed."""
        paths = manifest.paths()
        staged = {relative: path for relative, path in self._added.items() if relative in paths}
        files = dict(self.previous.manifest.files) if self.previous else {}
        files |= {name: File(sha256=sha256(path), bytes=path.stat().st_size) for name, path in staged.items()}
        return Bundle(self.root, manifest.with_(files={name: files[name] for name in sorted(paths)}), staged)

    def commit(self, manifest: Manifest) -> Bundle:
        """Move the added files into the bundle, and remove those that `manifest` no longer lists."""
        old = self.previous.manifest.files if self.previous else {}
        bundle = self.preview(manifest)
        manifest, moves = bundle.manifest, bundle.staged
        if moves or self.previous is None or manifest != self.previous.manifest:
            journal = {
                "moves": {name: str(path.relative_to(self.root)) for name, path in moves.items()},
                "obsolete": sorted(old.keys() - manifest.files.keys()),
                "manifest": manifest.model_dump_json(indent=1),
            }
            write_text(self.root / WORK / JOURNAL, json.dumps(journal))
            _finish_commit(self.root)
        for name in moves:
            remember_sha256((self.root / name).stat(), manifest.files[name].sha256)  # a rename changes ctime
        self.empty_store()
        return Bundle(self.root, manifest)


@contextmanager
def updating(root: Path, force: bool = False, *, is_build: bool = False) -> Iterator[Update]:
    """Lock a bundle's folder and yield an update of it. A folder that holds other files is refused."""
    require_writable(root, "--out, or copy the bundle there")
    if root.exists() and not (root / WORK).is_dir():
        if (root / MANIFEST).exists():
            open_bundle(root)
        elif is_taken(root):
            raise InputError(f"{root} exists and is not a bundle. Give --out a new or empty folder.")
    created = [folder for folder in (root, *root.parents) if not folder.exists()]
    with locked(root / WORK / "lock", f"writing {root}"):
        try:
            yield Update(root, force, is_build)
        finally:
            # A new folder in which nothing was finished is not left behind.
            if created and not (root / MANIFEST).exists() and not any((root / WORK).glob("staging/*/*")):
                shutil.rmtree(root / WORK)
                with suppress(OSError):
                    for folder in created:
                        folder.rmdir()


def _finish_commit(root: Path) -> None:
    """Carry out the journal, if there is one. Doing so twice does no harm."""
    path = root / WORK / JOURNAL
    if not path.exists():
        return
    journal = json.loads(path.read_text())
    for relative, staged in journal["moves"].items():
        source, target = inside(root, staged), inside(root, relative)
        if source.exists():
            target.parent.mkdir(exist_ok=True)
            source.replace(target)
    write_text(root / MANIFEST, journal["manifest"])
    for relative in journal["obsolete"]:
        inside(root, relative).unlink(missing_ok=True)
    path.unlink()
