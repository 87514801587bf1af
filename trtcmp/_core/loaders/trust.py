"""Decides whether a model's own code may run, and whether its pickles may be read.

Permission is never part of a bundle, since whoever made the bundle also wrote its manifest. `build` notes in
the user's cache which files its flags covered, so that this user need not repeat them for the same bytes.
"""

import os
from dataclasses import replace
from pathlib import Path

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.model_ref import ModelRef
from trtcmp._config.commands import SourceOptions
from trtcmp._config.options import flag
from trtcmp._core.loaders import model_files
from trtcmp._core.loaders.hub import hub_folder, local_path
from trtcmp._core.loaders.identity import (
    NamedFiles,
    describe_changes,
    folder_of,
    local_hashes,
    named_files,
    reads_files,
    refuse_changes,
    source_files,
)
from trtcmp._core.loaders.model_files import INDEX, is_pickle
from trtcmp._core.loaders.modelopt_files import saved_files
from trtcmp._core.loaders.source import relocated
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError, some
from trtcmp._util.files import cache_dir, digest, sha256, write_text

_CODE, _PICKLE = "trust_remote_code", "allow_pickle"
_ACTIONS = {_CODE: "run {}", _PICKLE: "load the pickled {}, which can run code"}


def remember_permissions(source: ModelRef) -> None:
    """Note the files that the flags of a build have covered."""
    for option in (option for option in _ACTIONS if getattr(source, option)):
        files = _code(source) if option == _CODE else _pickles(source, ()) | _checkpoints(source)
        for identity in _identities(source, files):
            write_text(_grant_file(option, identity), f"{flag(option)} {identity}\n")


def with_permissions(bundle: Bundle, config: SourceOptions, *, eager: bool = False) -> Bundle:
    """Return the bundle with this user's permissions, and say which files will run.

    A source model that has changed since the build is refused.
    `eager` is for a command that also reads the weights that engines replace.
    """
    manifest, model = bundle.manifest, config.model
    flags = {_CODE: config.trust_remote_code, _PICKLE: config.allow_pickle}
    allowed = {option: bool(value) for option, value in flags.items()}
    if reads_files(bundle, model, eager):
        moved = model if isinstance(model, str | Path) else None
        source = manifest.source if moved is None else _located(manifest.source, moved, flags[_PICKLE])
        engines = () if eager or model is not None else tuple(manifest.recorded)
        try:
            code, pickles = _code(source, fetch=allowed[_CODE]), _pickles(source, engines)
            checkpoints = _checkpoints(source) if eager else {}
        except InputError:  # files that are gone are refused when the model is loaded, on the flags alone
            files = {}
        else:
            # For each flag, the files that require it and those that it covers. A ModelOpt checkpoint seldom
            # requires it, so its own reader refuses the ones that do.
            files = {_CODE: (code, code), _PICKLE: (pickles, pickles | checkpoints)}
        for option, (required, covered) in files.items():
            if flags[option] is None:
                identities = _identities(source, covered)
                allowed[option] = bool(identities) and all(
                    _is_granted(option, identity) for identity in identities
                )
            _announce(bundle, option, required, flags[option], allowed[option])
    permitted = replace(bundle, manifest=manifest.with_(source=manifest.source.with_(**allowed)))
    refuse_changes(permitted, model, eager=eager)
    if changed := describe_changes(permitted, model, eager=eager):
        warn(changed)
    return permitted


def _announce(bundle: Bundle, option: str, files: NamedFiles, flagged: bool | None, allowed: bool) -> None:
    """Warn that these files are about to run or be unpickled, or refuse them if that is not allowed.

    `flagged` is the option as the user gave it, or None if it was left out.
    """
    if not files:
        return
    action = _ACTIONS[option].format(some(sorted(files), 20))
    if allowed:
        reason = f"{flag(option)} allows it" if flagged else "You allowed these very files at build"
        warn(f"About to {action}. {reason}.")
        return
    reason = "you have not allowed these files" if flagged is None else f"{flag('no_' + option)} forbids that"
    raise InputError(f"{bundle.root} needs to {action}, and {reason}. Pass {flag(option)} if you trust them.")


def _located(source: ModelRef, model: str | Path, allow_pickle: bool | None) -> ModelRef:
    """Return the source at its new place. That opens none of its files, except for a single checkpoint."""
    path, may_open = local_path(model), True
    if path and path.is_file() and is_pickle(path):
        may_open = _is_granted(_PICKLE, sha256(path)) if allow_pickle is None else allow_pickle
    return relocated(source.with_(trust_remote_code=True, allow_pickle=may_open), model)


def _code(source: ModelRef, *, fetch: bool = False) -> NamedFiles:
    """Return the model's Python files, and the ones beside them, which they can import."""
    location = source.config or source
    root = folder_of(location, INDEX)
    if fetch and location.kind == "hub":
        hub_folder(str(location.model), location.revision, "*.py")
    places = model_files.component_folders(root)
    folders = {
        places[name]
        for name, (library, _) in model_files.component_classes(root).items()
        if (places[name] / f"{library}.py").is_file()
    }
    if not isinstance(model_files.read_index(root)["_class_name"], str):
        folders.add(root)
    return named_files(location, root, [file for folder in folders for file in folder.glob("*.py")])


def _pickles(source: ModelRef, engines: tuple[str, ...]) -> NamedFiles:
    """Return the pickled weights that loading would read, without opening any."""
    files = {lora.path: Path(lora.path) for lora in source.loras}
    if source.config and is_pickle(checkpoint := Path(str(source.model))):
        files[str(checkpoint)] = checkpoint
        source = source.with_(**dict(source.config), config=None)
    for component in source_files(source, engines).values():
        files |= component
    return {name: file for name, file in files.items() if is_pickle(file)}


def _checkpoints(source: ModelRef) -> NamedFiles:
    """Return the files of ModelOpt's saved state."""
    return {str(file): file for file in saved_files(source).values()}


def _identities(source: ModelRef, files: NamedFiles) -> set[str]:
    """Return each local file's hash, and the commit of each repository, whose files may not be here yet."""
    models = filter(None, (source, source.config, source.image_encoder, *source.controlnets.values()))
    commits = {f"{location.model}@{location.revision}" for location in models if location.kind == "hub"}
    commits |= {f"{lora.path}@{lora.revision}" for lora in source.loras if lora.revision}
    return commits | set(local_hashes(files).values())


def _grant_file(option: str, identity: str) -> Path:
    return cache_dir("trusted") / digest(option, identity)


def _is_granted(option: str, identity: str) -> bool:
    """Return whether this user allowed a file or commit at a build. Another user's note does not count."""
    try:
        return _grant_file(option, identity).stat().st_uid == os.getuid()
    except OSError:
        return False
