import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import trtcmp
from trtcmp._config.precisions import PRECISIONS


@pytest.mark.parametrize("number", PRECISIONS.values(), ids=PRECISIONS)
def test_a_format_has_its_types_own_limits(number):
    limits = (ml_dtypes.iinfo if number.integer else ml_dtypes.finfo)(np.dtype(number.dtype))
    assert (number.largest, number.width_bits) == (limits.max, limits.bits)
    assert number.integer or number.bits == (limits.nexp, limits.nmant)


def test_no_other_file_spells_a_formats_name():
    """But for two tables of tensor types, where int8 is NumPy's word."""
    spelt = re.compile(f'"({"|".join(PRECISIONS)})"')
    files = {
        path.name for path in Path(trtcmp.__file__).parent.rglob("*.py") if spelt.search(path.read_text())
    }
    assert files <= {"precisions.py", "triton.py", "tensorrt_plan.py"}
