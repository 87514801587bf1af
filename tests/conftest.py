import functools
import gc
import os
import tempfile

import pytest

from trtcmp._compiler.targets import gpu_needs_classic
from trtcmp._core.hardware import CLASSIC, find_gpu, installed_compilers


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
def saved(tmp_path_factory):
    """saved(unets.sd15) is the folder of that pipeline. Copy it before changing it."""

    @functools.cache
    def save(make):
        folder = tmp_path_factory.mktemp(make.__name__)
        make().save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def built(saved, tmp_path_factory):
    """built(unets.sd15, **options) is a bundle that tests share. Copy it before changing it."""
    from harness.building import build

    @functools.cache
    def make_bundle(make, **options):
        return build(saved(make), tmp_path_factory.mktemp("bundle") / make.__name__, **options)

    return make_bundle
