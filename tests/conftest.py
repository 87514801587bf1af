import os
import tempfile

import pytest

from trtcmp._gpu import find_gpu


def pytest_configure(config):
    # Tests never read or fill the user's cache. Each xdist worker makes its own.
    cache = tempfile.TemporaryDirectory(prefix="trtcmp-test-cache-")
    config.add_cleanup(cache.cleanup)
    os.environ["TRTCMP_CACHE"] = cache.name


def pytest_collection_modifyitems(items):
    if find_gpu() is None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
