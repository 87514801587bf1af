import gc
import os
import shutil
import tempfile

import pytest

from trtcmp._core.compiler.targets import gpu_needs_classic
from trtcmp._util.files import digest, locked
from trtcmp._util.hardware import CLASSIC, find_gpu, installed_compilers


def pytest_configure(config):
    # Tests never read or fill the user's cache. Each xdist worker makes its own.
    cache = tempfile.TemporaryDirectory(prefix="trtcmp-test-cache-")
    config.add_cleanup(cache.cleanup)
    os.environ["TRTCMP_CACHE"] = cache.name


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks the millions of objects that the imports made


def pytest_collection_modifyitems(items):
    gpu = find_gpu()
    compiles = CLASSIC in installed_compilers() or (installed_compilers() and not gpu_needs_classic())
    for item in items:
        if not (marker := item.get_closest_marker("gpu")):
            continue
        if gpu is None:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        elif marker.kwargs.get("tensorrt") and not compiles:
            item.add_marker(pytest.mark.skip(reason=f"needs a TensorRT that compiles for {gpu.target}"))


@pytest.fixture(scope="session")
def shared_root(tmp_path_factory):
    """The folder of what tests share, across xdist workers too."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / "shared"


@pytest.fixture(scope="session", autouse=True)
def _sharing(shared_root):
    from tests.support.sharing import shared_sessions, unrecorded_outcomes

    with shared_sessions(), unrecorded_outcomes(shared_root):
        yield


@pytest.fixture(scope="session")
def made_once(shared_root):
    """made_once(key, make) is a folder that `make(folder)` has filled, in this xdist worker or in another."""

    def folder_for(key, make):
        folder = shared_root / digest(key)
        with locked(folder.with_suffix(".lock"), "making it"):
            if not folder.with_suffix(".done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                folder.with_suffix(".done").touch()
        return folder

    return folder_for


def _name(make):
    return f"{make.__module__}.{make.__qualname__}"


@pytest.fixture(scope="session")
def saved(made_once):
    """saved(unets.sd15) is the folder of that pipeline. Copy it before changing it."""

    def save(make):
        folder = made_once(_name(make), lambda folder: make().save_pretrained(folder / make.__name__))
        return folder / make.__name__

    return save


@pytest.fixture(scope="session")
def built(saved, made_once):
    """built(unets.sd15, **options) is a bundle that tests share. Copy it before changing it."""
    from harness.building import build
    from tests.support.sharing import shared_exports

    def bundle(make, **options):
        def make_bundle(folder):
            with shared_exports(made_once):
                build(saved(make), folder / make.__name__, **options)

        return made_once((_name(make), repr(sorted(options.items()))), make_bundle) / make.__name__

    return bundle
