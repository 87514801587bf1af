import pytest

from tests.support.miniature_video import stand_in_guardrail


@pytest.fixture(autouse=True)
def guardrail():
    with stand_in_guardrail():
        yield
