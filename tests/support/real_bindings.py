"""What the real TensorRT bindings offer, read without a GPU or TensorRT's libraries.

As a script, it prints the description of one module. Each version needs a process of its own.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CLASSIC_VERSIONS = ("10.16.1.11", "11.4.0.106")

# All that the extension needs of the libraries in order to be imported.
_SYMBOLS = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
createNvOnnxParser_INTERNAL createNvOnnxParserRefitter_INTERNAL getBuilderPluginRegistry
getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins"""


def _run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stderr}"
    return done.stdout


def _install(version):
    """The folder with that version's bindings wheel and empty libraries, made once per machine."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "trtcmp-tests"
    folder = cache / f"tensorrt-{version}-{sys.implementation.cache_tag}"
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        staged = Path(scratch) / "staged"
        wheel = f"tensorrt-cu13-bindings=={version}"
        _run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", staged, wheel)
        source = "".join(f"void *{symbol}(void) {{ return 0; }}\n" for symbol in _SYMBOLS.split())
        for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            path = staged / f"lib{library}.so.{version.partition('.')[0]}"
            _run("cc", "-shared", "-fPIC", "-xc", "-", "-o", path, input=source)
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another test process was first
                raise
    return folder


def describe(version):
    """Dotted name -> {"writable", "overloads"}, for a classic version, or for "rtx" as installed."""
    if version == "rtx":
        return json.loads(_run(sys.executable, "-P", __file__, "tensorrt_rtx"))
    folder = str(_install(version))
    environment = os.environ | {"PYTHONPATH": folder, "LD_LIBRARY_PATH": folder}
    # -S keeps an installed TensorRT, with libraries of another version, out of it.
    return json.loads(_run(sys.executable, "-PS", __file__, "tensorrt_bindings", env=environment))


def _overloads(name, doc):
    """Each overload's parameters as [name, has a default]. pybind11 gives them only in the docstring."""
    problems = []
    for text in re.findall(rf"^(?:\d+\. )?{name}\((.*)\) -> ", doc or "", re.MULTILINE):
        pieces = re.split(r"(?:^|, )(\w+): ", text)[1:]
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        problems.append([[parameter, " = " in rest] for parameter, rest in pairs if parameter != "self"])
    return problems


def _members(owner, prefix):
    for name in dir(owner):
        if name.startswith("_"):
            continue
        value = getattr(owner, name)
        is_class = isinstance(value, type)
        function, called = (value.__init__, "__init__") if is_class else (value, name)
        writable = isinstance(value, property) and value.fset is not None
        overloads = _overloads(called, function.__doc__) if callable(value) else []
        yield prefix + name, {"writable": writable, "overloads": overloads}
        if is_class and prefix.count(".") < 2:
            yield from _members(value, f"{prefix}{name}.")


if __name__ == "__main__":
    json.dump(dict(_members(importlib.import_module(sys.argv[1]), "")), sys.stdout)
