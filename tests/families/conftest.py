import pytest

from tests.support.miniature_transformers import small_edits
from tests.support.miniature_video import stand_in_guardrail


@pytest.fixture(autouse=True)
def stand_ins():
    with stand_in_guardrail(), small_edits():
        yield
