"""Finding a model and telling whether it changed, without importing torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trtcmp._bundle.manifest import Source
from trtcmp._errors import InputError
from trtcmp._files import digest, sha256

INDEX = "model_index.json"
_MODEL_FILES = {".json", ".safetensors", ".bin", ".txt", ".model", ".jinja"}


def resolve(
    model: Any,
    *,
    revision: str | None = None,
    weight_variant: str | None = None,
    allow_pickle: bool = False,
) -> Source:
    if not isinstance(model, str | Path):
        from trtcmp._models.objects import describe

        if revision or weight_variant or allow_pickle:
            raise InputError(
                "Options for loading a model would have no effect on one that is loaded already."
            )
        return describe(model)
    path = Path(model).expanduser()
    common: dict[str, Any] = {"weight_variant": weight_variant, "allow_pickle": allow_pickle}
    if path.exists():
        if revision:
            raise InputError(f"--revision is for a Hub id, but {path} is on this machine.")
        index = read_index(path)
        files = [path / INDEX]
        # Old pipelines keep their components' files at the top.
        for folder in {component_folder(path, name) for name in component_classes(index)}:
            files += [file for file in folder.iterdir() if file.suffix in _MODEL_FILES and file.is_file()]
        hashes = {str(file.relative_to(path)): sha256(file) for file in files}
        return Source(
            model=str(path.resolve()),
            kind="folder",
            pipeline_class=index["_class_name"],
            digest=digest(hashes, weight_variant),
            **common,
        )
    snapshot = hub_file(str(model), INDEX, revision).parent
    return Source(
        model=str(model),
        kind="hub",
        revision=snapshot.name,
        pipeline_class=read_index(snapshot)["_class_name"],
        digest=digest(str(model), snapshot.name, weight_variant),
        **common,
    )


def read_index(folder: Path) -> dict[str, Any]:
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder} is not a diffusers pipeline: it has no {INDEX}.")
    try:
        index = json.loads((folder / INDEX).read_bytes())
    except ValueError as error:
        raise InputError(f"{folder / INDEX} is damaged: {error}.") from None
    if not isinstance(index, dict) or not isinstance(index.get("_class_name"), str):
        raise InputError(f"{folder / INDEX} does not name one of diffusers' pipelines in _class_name.")
    return index


def component_classes(index: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """Each component's library and class."""
    pairs = {name: value for name, value in index.items() if isinstance(value, list) and len(value) == 2}
    return {name: (pair[0], pair[1]) for name, pair in pairs.items() if isinstance(pair[0], str)}


def component_folder(folder: Path, name: str) -> Path:
    return folder / name if (folder / name).is_dir() else folder


def hub_file(repo: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    with hub_errors(repo):
        return Path(hf_hub_download(repo, name, revision=revision))


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise InputError(f"{repo} is gated. Accept its terms on the Hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{repo} has no such revision on the Hub. Check --revision.") from None
    except errors.LocalEntryNotFoundError:
        raise InputError(
            f"{repo} is not a folder here and is not in the Hub's cache, and the Hub is offline or refused it. "
            "Check the name, the connection and HF_HUB_OFFLINE."
        ) from None
    except errors.HFValidationError:
        raise InputError(f"{repo} is not a file or folder here, and is not a Hub id.") from None
    except errors.HfHubHTTPError as error:
        raise InputError(
            f"{repo} is not a folder here, and the Hub has no diffusers model of that name for you "
            f"(HTTP {error.response.status_code}). Check the name; for a private one, run `hf auth login`."
        ) from None
