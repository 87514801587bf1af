import shutil
import tarfile

import pytest

from harness import modelopt_alone
from miniatures import unets
from tests.foreign.record_optimum import ARCHIVE


@pytest.fixture(scope="session")
def optimum(made_once):
    """optimum("unet") is that component of the SDXL miniature, as Optimum exported it."""

    def extract(folder):
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(folder, filter="data")

    return lambda component: made_once("optimum", extract) / component / "model.onnx"


@pytest.fixture(scope="session")
def modelopt(made_once):
    """modelopt("fp8") is the SD 1.5 miniature's UNet, as ModelOpt exports it. Copy it before changing it."""

    def exported(precision, make=unets.sd15, **options):
        def write(folder):
            modelopt_alone.export(make(), folder / "model.onnx", precision, **options)

        return made_once(("modelopt", make.__name__, precision, repr(options)), write) / "model.onnx"

    return exported


@pytest.fixture
def bundle(built, tmp_path):
    """A bundle of the SD 1.5 miniature that a test may change."""
    return shutil.copytree(built(unets.sd15, precision="fp8", recipe="stock"), tmp_path / "bundle")
