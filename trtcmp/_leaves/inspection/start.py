"""Starts `trtcmp inspect`, of a bundle or of a lone ONNX file."""

from pathlib import Path

from trtcmp._bundle.bundle import open_bundle
from trtcmp._config.commands import InspectConfig
from trtcmp._leaves.inspection.inspection import Inspection, inspect_bundle
from trtcmp._util.errors import InputError


def start_inspection(config: InspectConfig) -> Inspection:
    path = Path(config.bundle).expanduser()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        return inspect_bundle(open_bundle(config.bundle), config.variant, config.gpu)
    if config.variant or config.gpu:
        raise InputError(
            "--variant and --gpu need a bundle. Add the graph to one with `trtcmp build --onnx`."
        )
    from trtcmp._leaves.inspection.bare_graph import inspect_graph

    return inspect_graph(path)
