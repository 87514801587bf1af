import pytest

from miniatures.image_transformers import small_edits
from miniatures.video_transformers import stand_in_guardrail


@pytest.fixture(autouse=True)
def stand_ins():
    with stand_in_guardrail(), small_edits():
        yield
