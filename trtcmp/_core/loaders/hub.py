"""Telling a path from a Hub id, and fetching from the Hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trtcmp._core.loaders.model_files import WEIGHTS
from trtcmp._util.errors import UNWRITABLE, InputError


def hub_folder(repo: str, revision: str | None, *patterns: str) -> Path:
    """Fetch the files that match any of the patterns, and return the snapshot's folder."""
    from huggingface_hub import snapshot_download

    with hub_errors(repo):
        return Path(snapshot_download(repo, revision=revision, allow_patterns=list(patterns)))


def hub_file(repo: str, name: str, revision: str | None) -> Path:
    """Fetch one file of a repository, and return its place in the Hub's cache."""
    from huggingface_hub import hf_hub_download

    with hub_errors(repo):
        return Path(hf_hub_download(repo, name, revision=revision))


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    """Turn a failed request to the Hub into an InputError with a remedy.

    The libraries' own messages are left out, because some quote a request's headers, which hold the token.
    """
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise InputError(f"{repo} is gated. Accept its terms on the Hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{repo} has no such revision on the Hub. Check --revision.") from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        raise InputError(
            f"{repo} is not a folder here and is not in the Hub's cache, and the Hub is offline or "
            "refused it. Check the name, the connection and HF_HUB_OFFLINE."
        ) from None
    except errors.HFValidationError:
        raise InputError(f"{repo} is not a file or folder here, and is not a Hub id.") from None
    except errors.HfHubHTTPError as error:
        raise InputError(
            f"{repo} is not a folder here, and the Hub has no diffusers model of that name for you "
            f"(HTTP {error.response.status_code}). Check the name; for a private one, run `hf auth login`."
        ) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in UNWRITABLE:
            variable = "HF_HUB_CACHE" if os.environ.get("HF_HUB_CACHE") else "HF_HOME"
            raise InputError(
                f"Cannot store {repo} in the Hub's cache: {error}. Set {variable} to another folder."
            ) from None
        if not type(error).__module__.startswith(("httpx", "httpcore")):
            raise
        raise InputError(
            f"The request for {repo} to the Hub failed ({type(error).__name__}). "
            "Check the connection, HF_ENDPOINT and HF_TOKEN."
        ) from None


def local_path(name: str | Path) -> Path | None:
    """Return the file or folder that `name` stands for, or None if it is a Hub id."""
    text = str(name)
    if re.match(r"[a-z]+:/", text):  # the message does not quote it, since a URL can carry a token
        raise InputError("Addresses are not fetched. Give a Hub id (OWNER/NAME), or download the file first.")
    path = Path(text).expanduser()
    if text and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        # A file keeps its name: in the Hub's cache it is a link to a blob that has no suffix.
        return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    if isinstance(name, Path) or text.startswith(("/", ".", "~")) or path.suffix.lower() in WEIGHTS:
        raise InputError(f"{name} does not exist. Check the path.")
    return None
