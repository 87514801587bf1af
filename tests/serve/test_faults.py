"""A server that meets a failure goes on if it can, and otherwise says so and exits."""

import numpy as np
import openai
import pytest

from harness.serving import serving, until
from miniatures import unets
from tests.support.stock import PROMPT, command


@pytest.fixture(scope="module")
def bundle(built):
    return built(unets.sd15, precision="none")


@pytest.mark.slow
def test_it_survives_a_lack_of_memory_but_not_a_broken_gpu(bundle, tmp_path):
    with serving(bundle, tmp_path / "log", module="tests.support.faulty_server") as server:
        before = server.images(PROMPT, seed=0)
        with pytest.raises(openai.InternalServerError):
            server.images("run out of memory")
        assert np.array_equal(server.images(PROMPT, seed=0), before)
        assert server.http.get("/health").status_code == 200

        with pytest.raises(openai.InternalServerError):
            server.images("break the GPU")
        until(lambda: server.http.get("/health").status_code == 503)
        assert server.http.get("/health").json()["status"] == "failed"
        assert server.http.post("/v1/images/generations", json={"prompt": PROMPT}).status_code == 503
        assert server.process.wait(60) == 3
    assert "illegal memory access" in server.log.read_text()


@pytest.mark.slow
def test_a_killed_server_starts_again_on_its_port(bundle, tmp_path):
    with serving(bundle, tmp_path / "log") as killed:
        before = killed.images(PROMPT, seed=0)
        killed.process.kill()  # with the client's connection still open
        killed.process.wait()
        with serving(bundle, tmp_path / "again", port=killed.http.base_url.port) as server:
            assert np.array_equal(server.images(PROMPT, seed=0), before)


def test_an_empty_key_in_the_environment_does_not_start_an_open_server(bundle, monkeypatch, capsys):
    monkeypatch.setenv("TRTCMP_API_KEY", "")
    assert command("serve", bundle, "--port", 0) == 2
    assert "TRTCMP_API_KEY is empty" in capsys.readouterr().err
