"""Work that many tests would repeat on the same bytes: exporting a reference, and opening a graph."""

import pickle
import shutil
from contextlib import contextmanager
from functools import lru_cache
from unittest import mock

from trtcmp._build.source_model import SourceModel
from trtcmp._compare.outcomes import record_outcomes
from trtcmp._runtime.onnx_engine import OnnxEngine
from trtcmp._util.files import digest, sha256

_KEPT_SESSIONS = 16
_SMALL_BYTES = 16 << 20


@contextmanager
def shared_exports(made_once):
    """Bundles that differ only in their variants trace their reference once. Each still checks it."""
    export = SourceModel.export

    def export_once(model, args, golden_calls, served, folder):
        def make(shared):
            info = export(model, args, golden_calls, served, shared)
            (shared / "fields.pickle").write_bytes(pickle.dumps(info))

        shared = made_once(
            (model._config.key, args.cfg_parallel, args.component, args.dtype, args.ranks), make
        )
        shutil.copytree(shared, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.pickle"))
        return pickle.loads((shared / "fields.pickle").read_bytes())

    with mock.patch.object(SourceModel, "export", export_once):
        yield


@contextmanager
def unrecorded_outcomes(shared_root):
    """A comparison that one test fails on purpose must not change which variant the next test loads."""

    def record_elsewhere(variants, report):
        record_outcomes([v for v in variants if not v.bundle.root.is_relative_to(shared_root)], report)

    with mock.patch("trtcmp._compare.start.record_outcomes", record_elsewhere):
        yield


@contextmanager
def shared_sessions():
    """An engine whose weights are constants has no state, so those of the same files share a session."""
    initialize = OnnxEngine.__init__
    state_of = lru_cache(_KEPT_SESSIONS)(lambda key: {})

    def initialize_once(engine, path, signature, exchange=None, *, optimize=True):
        files = (path, path.with_name(f"{path.name}.data"))
        small = all(file.is_file() and file.stat().st_size < _SMALL_BYTES for file in files)
        is_shared = small and optimize and not (signature.weights or exchange)
        state = state_of(digest(*map(sha256, files))) if is_shared else {}
        if not state:
            initialize(engine, path, signature, exchange, optimize=optimize)
            state.update(vars(engine))
        vars(engine).update(state, _path=path, signature=signature)

    with mock.patch.object(OnnxEngine, "__init__", initialize_once):
        yield
