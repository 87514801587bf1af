import shutil

import pytest

from miniatures import unets


@pytest.fixture(scope="session")
def shared(built):
    """An SD 1.5 with fp8 and int8, and with sampling that is not the pipeline's own."""
    sampling = {
        "scheduler": "ddim",
        "guidance_scale": 4.0,
        "negative_prompt": "blur",
        "height": 8,
        "width": 8,
    }
    return built(unets.sd15, recipe="stock", **sampling)


@pytest.fixture
def bundle(shared, tmp_path):
    """A copy, so also a bundle that has been moved."""
    return shutil.copytree(shared, tmp_path / "bundle")
