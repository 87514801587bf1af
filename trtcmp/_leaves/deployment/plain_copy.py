"""Finding the files of a pipeline that can go into a pack as they are, with no model loaded.

Any other pipeline is loaded and saved again, by pipeline_copy.py. That fuses its adapters, and leaves behind
whatever else lies in its folders.
"""

import re
from pathlib import Path

from trtcmp._bundle.manifest import Manifest
from trtcmp._core.loaders import model_files
from trtcmp._core.loaders.identity import folder_of, source_files
from trtcmp._core.loaders.model_files import INDEX, WEIGHTS

# What the libraries themselves save for a component, apart from its weights.
_USUAL_FILE = re.compile(
    r"(\w+_)?config\.json|model_index\.json|(tokenizer|vocab|special_tokens_map|added_tokens)\.json"
    r"|(vocab|merges)\.txt|\w+\.model|chat_template\.(jinja|json)"
)


def plain_files(manifest: Manifest) -> dict[str, Path] | None:
    """Return the files to copy, by their paths in the copy. Return None if the pipeline must be loaded."""
    source = manifest.source
    additions = (source.loras, source.controlnets, source.ip_adapter, source.image_encoder, source.config)
    if source.kind not in ("folder", "hub") or any(additions) or source.trust_remote_code or not source.files:
        return None
    engines = manifest.recorded.keys() - {"vae_decoder"}  # the VAE's weights are still needed to encode
    root, present = folder_of(source, INDEX), source_files(source, engines)
    engine_folders = {
        folder for name, folder in model_files.component_folders(root).items() if name in engines
    }
    copies: dict[str, Path] = {}
    for component, recorded in source.files.items():
        files = present.get(component, {})
        needed = {name for name in recorded if not (component in engines and Path(name).suffix in WEIGHTS)}
        if not needed or needed != files.keys():  # as when the Hub's files are not on this machine
            return None
        for file in files.values():
            if file.suffix in WEIGHTS and file.parent in engine_folders:  # in a pipeline with no subfolders
                continue
            if file.suffix == ".safetensors" and _holds_only_weights(file):
                copies |= _weight_copies(file, root, source.weight_variant)
            elif _USUAL_FILE.fullmatch(file.name):
                copies[file.relative_to(root).as_posix()] = file
            else:
                return None
    return copies


def _holds_only_weights(file: Path) -> bool:
    """Tell whether a file is as a library saves it. A trainer may note prompts and paths in its header."""
    is_custom = file in model_files.custom_named_weights(file.parent)
    return not is_custom and model_files.read_metadata(file).keys() <= {"format"}


def _weight_copies(file: Path, root: Path, weight_variant: str | None) -> dict[str, Path]:
    """Place a weight file in the copy, with its index if it is a shard. A pack has no weight variants."""
    indexes = [
        index
        for index in file.parent.glob("*.index*.json")
        if file.name in model_files.read_weight_map(index).values()
    ]
    found_by = indexes[0] if indexes else file  # the file that the libraries look for by name
    folder = file.parent.relative_to(root)
    name = found_by.name.replace(f".{weight_variant}.", ".") if weight_variant else found_by.name
    return {(folder / name).as_posix(): found_by} | (
        {(folder / file.name).as_posix(): file} if indexes else {}
    )
