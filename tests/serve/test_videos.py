"""The video routes of a real process, through the official client and as curl calls vLLM-Omni's."""

import base64
import io
import time

import openai
import pytest
from PIL import Image

import trtcmp
from harness.serving import serving, until
from miniatures import video_transformers as videos
from tests.support.stock import PROMPT, picture

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
BUILD = {"precision": "int8", "recipe": "stock", "calibration_size": 1, **videos.SIZE}
ENDLESS = {"num_inference_steps": 1000, "num_frames": 13}


@pytest.fixture(scope="module")
def bundle(built):
    return built(videos.wan, **BUILD, components="vae_decoder", frames_range="3:13")


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    with serving(bundle, tmp_path_factory.mktemp("serve") / "log", "--max-queue", 3) as started:
        yield started


def post(server, files=None, **fields):
    form = {name: (None, str(value)) for name, value in ({"prompt": PROMPT} | fields).items()}
    return server.http.post("/v1/videos", files=form | (files or {}))


def state(server, job):
    return server.http.get(f"/v1/videos/{job['id']}").json()


def finished(server, response):
    assert response.status_code == 200, response.text
    return until(lambda: (now := state(server, response.json()))["completed_at"] and now)


def content(server, job):
    return server.http.get(f"/v1/videos/{job['id']}/content")


def generated(bundle, out, **options):
    trtcmp.generate(bundle, out, prompt=PROMPT, force=True, **options)
    return (out / "0000.mp4").read_bytes()


def test_a_served_video_is_the_one_that_generate_writes(server, bundle, tmp_path):
    video = server.client.videos.create(prompt=PROMPT, seconds="1", extra_body={"seed": 7, "fps": 9})
    assert (video.status, video.progress, video.size, video.seconds) == ("queued", 0, "16x16", "1")
    video = server.client.videos.poll(video.id, poll_interval_ms=20)
    assert (video.status, video.progress, video.expires_at - video.completed_at) == ("completed", 100, 3600)
    served = server.client.videos.download_content(video.id).read()
    assert served == generated(bundle, tmp_path, seed=7, fps=9, num_frames=9)

    other = finished(server, server.http.post("/v1/videos", json={"prompt": PROMPT, "seed": 8, "width": 16}))
    assert content(server, other).headers["content-type"] == "video/mp4"
    assert content(server, other).content == generated(bundle, tmp_path, seed=8)
    assert [listed.id for listed in server.client.videos.list(limit=1)][:2] == [other["id"], video.id]
    for stage in ("queue", "text_encoding", "loop", "decoding", "file_encoding"):
        assert server.metric("trtcmp_stage_seconds_count", stage=stage) >= 2

    assert server.client.videos.delete(video.id).deleted
    with pytest.raises(openai.NotFoundError):
        server.client.videos.retrieve(video.id)


def test_jobs_show_their_progress_fill_the_queue_and_can_be_cancelled(server):
    jobs = [post(server, **ENDLESS).json() for _ in range(3)]
    assert post(server).status_code == 429
    until(lambda: state(server, jobs[0])["progress"] > 0)
    assert [state(server, job)["status"] for job in jobs] == ["in_progress", "queued", "queued"]
    assert content(server, jobs[0]).status_code == 409
    loops = server.metric("trtcmp_stage_seconds_count", stage="loop")
    for job in reversed(jobs):
        assert server.http.delete(f"/v1/videos/{job['id']}").json()["deleted"]
    assert finished(server, post(server))["status"] == "completed"
    assert server.metric("trtcmp_stage_seconds_count", stage="loop") == loops + 1  # none of the three ended
    assert server.metric("trtcmp_queued_requests") == 0


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"num_frames": 15}, "num_frames", "3 to 13 frames, in steps of 2"),
        ({"num_frames": 4}, "num_frames", "in steps of 2"),
        ({"seconds": 4}, "seconds", "at 16 fps is 64 frames"),
        ({"seconds": "nan"}, "seconds", "finite"),
        ({"seconds": 1, "num_frames": 5}, "seconds", "cannot be given with num_frames"),
        ({"width": 32}, "size", "the engines serve 16x16"),
        ({"prompt": ""}, "prompt", "is required"),
        ({"n": 2}, "n", "Unknown field"),
        ({"image_reference": '{"image_url": "file:///etc/hostname"}'}, "image_reference", "fetches"),
    ],
)
def test_a_bad_request_starts_no_job(fields, param, words, server):
    response = post(server, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]


def test_what_only_the_model_can_refuse_fails_the_job(server):
    job = finished(server, post(server, guidance_scale_2=3))
    assert (job["status"], job["error"]["param"]) == ("failed", "guidance_scale_2")
    assert content(server, job).status_code == 409


def test_the_key_guards_videos_and_images_are_refused(server):
    assert server.http.get("/v1/videos", headers={"Authorization": ""}).status_code == 401
    response = server.http.post("/v1/images/generations", json={"prompt": PROMPT})
    assert response.status_code == 400 and "/v1/videos" in response.text


def test_a_video_starts_from_an_upload_and_storage_is_bounded_and_expires(built, tmp_path, monkeypatch):
    picture(tmp_path / "built.png")
    picture(tmp_path / "sent.png", seed=1)
    bundle = built(videos.wan_from_picture, **BUILD, image=str(tmp_path / "built.png"))
    expected = generated(bundle, tmp_path / "out", seed=1, image=tmp_path / "sent.png")
    upload = {"input_reference": ("a.png", (tmp_path / "sent.png").read_bytes())}
    (storage := tmp_path / "storage").mkdir()
    monkeypatch.setenv("TMPDIR", str(storage))
    limits = ("--video-storage", 2.5 * len(expected) / 2**30, "--video-expiry", 20)
    with serving(bundle, tmp_path / "log", *limits) as server:
        assert post(server).json()["error"]["param"] == "input_reference"
        assert post(server, {"input_reference": ("a.png", b"text")}).status_code == 400
        jobs = [finished(server, post(server, upload, seed=1)) for _ in range(2)]
        url = f"data:image/png;base64,{base64.b64encode(upload['input_reference'][1]).decode()}"
        as_json = {"prompt": PROMPT, "seed": 1, "input_reference": {"image_url": url}}
        jobs.append(finished(server, server.http.post("/v1/videos", json=as_json)))
        assert content(server, jobs[0]).status_code == 404
        assert [content(server, job).content for job in jobs[1:]] == [expected] * 2
        assert [path.name for path in storage.glob("trtcmp-videos-*/*/*")] == ["video.mp4"] * 2

        Image.new("RGB", (64, 16)).save(wide := io.BytesIO(), "PNG")
        last = finished(server, post(server, {"input_reference": ("a.png", wide.getvalue())}))
        assert [warning["code"] for warning in last["warnings"]] == ["image_resized"]
        until(lambda: not list(storage.glob("trtcmp-videos-*/*")))
        assert time.time() >= last["expires_at"] and content(server, last).status_code == 404
