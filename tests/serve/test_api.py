"""The official client against a real process, whose engines have one size and take one image at a time."""

import asyncio
import base64
import io
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from fastapi import Request
from openai.types import image_edit_params, image_generate_params
from PIL import Image

import trtcmp
from harness.serving import KEY, serving, until
from miniatures import unets
from tests.support.stock import PROMPT, command, picture, saved_image
from trtcmp._leaves.server import uploads
from trtcmp._leaves.server.refusals import Refusal

QUEUE, NAME = 3, "acme/owls v2"
GENERATIONS, EDITS = "/v1/images/generations", "/v1/images/edits"


@pytest.fixture(scope="module")
def bundle(built):
    return built(unets.sd15, precision="fp8", recipe="stock", scheduler="ddim")


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    flags = ("--max-queue", QUEUE, "--served-model-name", NAME)
    with serving(bundle, tmp_path_factory.mktemp("serve") / "log", *flags) as started:
        yield started


def generated(bundle, out, count=1, **options):
    trtcmp.generate(bundle, out, prompt=PROMPT, samples=count, force=True, **options)
    return [saved_image(out, index, "") for index in range(count)]


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return "picture.png", file.getvalue()


def refusal(response, status):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]


def test_it_is_healthy_only_once_warm_and_says_what_it_runs(server, bundle, tmp_path):
    assert server.first_health == 503
    assert server.http.get("/health").json() == {"status": "ok", "runtime": "onnxruntime"}
    assert "No GPU was found" in server.log.read_text()
    (model,) = server.client.models.list().data
    judged = trtcmp.compare(bundle, tmp_path, samples=1).candidates["fp8"].files
    assert (model.id, model.variant, model.sizes, model.files) == (NAME, "fp8", "16x16", judged)


def test_the_model_is_retrieved_by_its_name_or_by_one_of_openais(server):
    (model,) = server.client.models.list().data
    assert all(server.client.models.retrieve(name) == model for name in (NAME, "fp8", "dall-e-3"))
    assert server.http.get(f"/v1/models/{NAME}").json()["id"] == NAME  # with its slash left as it is
    assert refusal(server.http.get("/v1/models/gpt-4o"), 404)["code"] == "model_not_found"


def test_defaults_nulls_and_hints_change_nothing(server):
    defaults = {"n": 1, "size": "auto", "background": "auto", "output_compression": 100, "stream": False}
    defaults |= {"partial_images": 0, "frame_count": 9, "frame_duration_ms": 200, "lora": [], "lora_scale": 1}
    hints = {"model": "dall-e-3", "quality": "hd", "style": "natural", "moderation": "low", "user": "u"}
    hints |= {"complexity": "high", "input_fidelity": "low", "safety_identifier": "u"}
    specified = (image_generate_params.ImageGenerateParamsBase, image_edit_params.ImageEditParamsBase)
    nulls = {name: None for params in specified for name in params.__annotations__}
    answers = [
        server.http.post(GENERATIONS, json=fields | {"prompt": PROMPT, "seed": 0}).json()
        for fields in ({}, defaults | hints, nulls, {"size": "", "output_format": ""})
    ]
    assert all(answer["data"] == answers[0]["data"] and answer["model"] == NAME for answer in answers)
    assert "warnings" not in answers[0]


@pytest.mark.parametrize("field", ["prompt", "negative_prompt"])
def test_a_client_is_told_once_that_its_prompt_was_truncated(server, field):
    answer = server.http.post(GENERATIONS, json={"prompt": PROMPT, "n": 2, field: "a tall owl " * 40}).json()
    (warning,) = answer["warnings"]
    assert (warning["code"], warning["param"]) == ("prompt_truncated", field)
    assert f"to {unets.sd15().tokenizer.model_max_length} tokens" in warning["message"]


def test_a_url_holds_the_image_itself(server):
    options = {"prompt": PROMPT, "output_format": "webp", "extra_body": {"seed": 0}}
    (plain,) = server.client.images.generate(**options).data
    (linked,) = server.client.images.generate(**options, response_format="url").data
    assert (linked.url, linked.b64_json) == (f"data:image/webp;base64,{plain.b64_json}", None)


def test_image_i_is_the_one_that_generate_makes_from_seed_plus_i(server, bundle, tmp_path):
    fields = {"seed": 7, "num_inference_steps": 4, "guidance_scale": 3.0, "negative_prompt": "blur"}
    assert np.array_equal(server.images(PROMPT, n=2, **fields), generated(bundle, tmp_path, 2, **fields))
    assert np.array_equal(server.images(PROMPT, seed=0, size="16x16"), generated(bundle, tmp_path))


def test_a_request_with_no_seed_is_told_the_one_that_it_got(server):
    first, second = (server.client.images.generate(prompt=PROMPT, model="fp8").data[0] for _ in range(2))
    again = server.client.images.generate(prompt=PROMPT, extra_body={"seed": first.seed}).data[0]
    assert again.b64_json == first.b64_json != second.b64_json


@pytest.mark.parametrize(("kind", "start"), [("jpeg", "/9j/"), ("webp", "UklGR")])
def test_other_formats(server, kind, start):
    answer = server.client.images.generate(prompt=PROMPT, output_format=kind, output_compression=50)
    assert answer.output_format == kind and answer.data[0].b64_json.startswith(start)


def test_an_edit_repaints_what_is_transparent_in_its_mask(server, bundle, tmp_path):
    image, out = png(picture(tmp_path / "image.png", size=(40, 24))), tmp_path / "out"
    expected = generated(bundle, out, image=tmp_path / "image.png", pipeline_args={"strength": 0.7})
    assert np.array_equal(server.images(PROMPT, image=[image], seed=0, strength=0.7), expected)

    white, holed = Image.new("L", (40, 24)), Image.new("RGBA", (40, 24), "white")
    white.paste(255, (0, 0, 20, 24))
    holed.paste((0, 0, 0, 0), (0, 0, 20, 24))
    white.save(tmp_path / "mask.png")
    expected = generated(bundle, out, image=tmp_path / "image.png", mask_image=tmp_path / "mask.png")
    for mask in (white, holed):
        assert np.array_equal(server.images(PROMPT, image=image, mask=png(mask), seed=0), expected)
    for labels in (white.point(lambda level: level // 255), white.convert("RGBA")):  # as segmenters save it
        assert np.array_equal(server.images(PROMPT, image=image, mask=png(labels), seed=0), expected)
    with pytest.raises(openai.BadRequestError, match="The mask selects nothing"):
        server.images(PROMPT, image=image, mask=png(Image.new("L", (40, 24))))
    assert np.array_equal(server.images(PROMPT, seed=0), generated(bundle, out))


def test_an_edit_with_no_mask_repaints_the_hole_in_its_image(server, tmp_path):
    holed, mask = picture(tmp_path / "image.png").convert("RGBA"), Image.new("L", (16, 16))
    holed.paste((255, 255, 255, 0), (0, 0, 8, 16))
    mask.paste(255, (0, 0, 8, 16))
    opaque = png(holed.convert("RGB"))
    expected = server.images(PROMPT, image=opaque, mask=png(mask), seed=0)
    assert np.array_equal(server.images(PROMPT, image=png(holed), seed=0), expected)
    assert not np.array_equal(server.images(PROMPT, image=opaque, seed=0), expected)

    def linked(file):
        return {"image_url": f"data:image/png;base64,{base64.b64encode(file[1]).decode()}"}

    in_json = {"prompt": PROMPT, "seed": 0, "images": [linked(opaque)], "mask": linked(png(mask))}
    encoded = server.http.post(EDITS, json=in_json).json()["data"][0]["b64_json"]
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(encoded))), expected[0])
    for images in ([{"file_id": "file-1"}], [{"image_url": "image.png"}], [linked(opaque)] * 2, "image.png"):
        assert refusal(server.http.post(EDITS, json=in_json | {"images": images}), 400)["param"] == "images"


def test_size_auto_never_stretches_a_picture(server):
    wide, square = (png(Image.new("RGB", size, "red")) for size in ((40, 24), (40, 40)))
    with pytest.raises(openai.BadRequestError, match="cannot keep its proportions"):
        server.client.images.edit(prompt=PROMPT, image=wide, size="auto")
    answer = server.client.images.edit(prompt=PROMPT, image=square, size="auto")
    assert (answer.size, answer.warnings[0]["code"]) == ("16x16", "image_resized")


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("size", "1024x1024", "16x16"),
        ("size", "large", "16x16"),
        ("n", 11, "10"),
        ("n", True, "integer"),
        ("seed", -1, "0"),
        ("seed", 2**32, "4294967285"),
        ("prompt", None, "required"),
        ("prompt", ["a"], "string"),
        pytest.param("prompt", "a" * 20_001, "20000", id="long"),
        ("response_format", "file", "b64_json"),
        ("background", "transparent", "opaque"),
        ("output_format", "gif", "png"),
        ("partial_images", 2, "0"),
        ("store", True, "false"),
        ("frame_count", 4, "GIF"),
        ("lora", "ink", "no adapters"),
        ("lora", [{"path": "ink"}], "must have a name"),
        ("lora_scale", 0.5, "needs lora"),
        ("stream", True, "false"),
        ("strength", 0.5, "edits"),
        ("output_compression", 50, "jpeg"),
        ("num_inference_steps", 1001, "1000"),
        ("guidance_scale", 1, "other side of 1"),
        ("steps", 4, "num_inference_steps"),
        ("image", "image.png", "Unknown field"),
    ],
)
def test_a_bad_field_is_named_with_what_is_allowed(server, name, value, allowed):
    with pytest.raises(openai.BadRequestError) as refused:
        server.client.images.generate(prompt=PROMPT, extra_body={name: value})
    assert (refused.value.param, refused.value.type) == (name, "invalid_request_error")
    assert allowed in refused.value.body["message"] and "--" not in refused.value.body["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"{",
        b"\xff",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "guidance_scale": NaN}',
        b"[" * 999,
    ],
    ids=range(7),
)
def test_a_body_that_is_no_request(server, body):
    refusal(server.http.post(GENERATIONS, content=body), 400)


def test_a_form_that_is_no_edit(server):
    def post(*files, **fields):
        return server.http.post(EDITS, data={"prompt": PROMPT} | fields, files=files)

    name, content = good = png(Image.effect_noise((16, 16), 50))
    for files in [[("image", (name, bad))] for bad in (b"", b"text", content[:80])] + [
        [("image[]", good)] * 2,
        [("mask", good)],
    ]:
        error = refusal(post(*files), 400)
        assert error["param"] == "image" and "/" not in error["message"]
    assert refusal(post(("mask", good), image="image.png"), 400)["param"] == "image"
    assert (
        refusal(post(("image", good), ("mask", png(Image.new("L", (32, 16), 255)))), 400)["param"] == "mask"
    )
    assert refusal(post(("image", good), n="two"), 400)["param"] == "n"
    assert refusal(post(("image", good), strength="0.01"), 400)["param"] == "strength"  # leaves no step
    refusal(server.http.post(EDITS, json={"prompt": PROMPT}), 400)
    form = {"content-type": "multipart/form-data; boundary=b"}
    refusal(server.http.post(EDITS, content=b"no parts", headers=form), 400)
    assert "16,777,216 pixels" in refusal(post(("image", png(Image.new("1", (4097, 4096))))), 413)["message"]
    assert "32 MiB" in refusal(post(("image", (name, bytes(32 << 20)))), 413)["message"]


def test_a_large_body_is_refused_whether_or_not_it_gives_its_length(server):
    for content in (bytes(2 << 20), iter([bytes(1 << 20)] * 2)):
        assert "1 MiB" in refusal(server.http.post(GENERATIONS, content=content), 413)["message"]


def test_a_body_that_stalls_is_refused(monkeypatch):
    async def never():
        await asyncio.Event().wait()

    monkeypatch.setattr(uploads, "UPLOAD_S", 0.05)
    with pytest.raises(Refusal, match="did not arrive") as refused:
        asyncio.run(uploads.read_generation(Request({"type": "http", "headers": []}, never)))
    assert refused.value.status == 408


def test_the_key_guards_the_api_alone(server):
    for wrong in ("", KEY, f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é".encode()):
        for method, path in (("GET", "/v1/models"), ("POST", GENERATIONS), ("POST", EDITS)):
            response = server.http.request(method, path, headers={"Authorization": wrong})
            assert refusal(response, 401)["code"] == "invalid_api_key"
    assert all(
        server.http.get(path, headers={"Authorization": ""}).is_success for path in ("/health", "/metrics")
    )
    refusal(server.http.get("/docs"), 404)
    refusal(server.http.get(GENERATIONS), 405)
    assert KEY not in server.log.read_text()


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(server):
    body = b'{"prompt": "slow", "n": 10, "num_inference_steps": 100}'
    head = f"POST {GENERATIONS} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
    before = server.metric("trtcmp_batch_images_sum")
    clients = [socket.create_connection(("127.0.0.1", server.http.base_url.port)) for _ in range(QUEUE)]
    for place, client in enumerate(clients):
        client.sendall(request if place else request[:-5])  # one never finishes its body
    until(lambda: server.metric("trtcmp_queued_requests") == QUEUE)
    with pytest.raises(openai.RateLimitError) as refused:
        server.images(PROMPT)
    assert refused.value.response.headers["retry-after"]
    for client in clients:
        client.close()
    until(lambda: server.metric("trtcmp_requests_total", status="499") == QUEUE)
    assert len(server.images(PROMPT)) == 1
    assert server.metric("trtcmp_batch_images_sum") - before < 10  # of the 20 that they asked for


def test_bad_options_are_refused_before_the_model_is_loaded(server, bundle, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # as the command does, but for this test alone
    assert command("serve", bundle, "--port", server.http.base_url.port) == 2
    assert command("serve", bundle, "--port", 0, "--api-key", "") == 2
    assert command("serve", bundle, "--port", 0, "--height", 64) == 2
    assert command("serve", bundle, "--port", 0, "--served-model-name", " ") == 2
    errors = capsys.readouterr().err
    assert "Cannot listen" in errors and "cannot be empty" in errors and "serve only 16" in errors


@pytest.mark.slow
def test_a_report_lets_it_start_only_on_files_that_passed_a_gate(
    server, built, bundle, tmp_path, capsys, monkeypatch
):
    """The port is taken, so a server that gets past its report stops there, before it loads a model."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for run, gate in (
        ("passed", {"min_psnr": 1}),
        ("failed", {"min_psnr": 99}),
        ("ungated", {"gate": "none"}),
    ):
        trtcmp.compare(shutil.copytree(bundle, tmp_path / f"{run}-copy"), tmp_path / run, samples=1, **gate)
    other = built(unets.sd15, precision="int8", recipe="stock", scheduler="ddim")
    for served, run, message in (
        (bundle, "passed", "Cannot listen"),
        (bundle, "failed", "has not passed"),
        (bundle, "ungated", "no gate checked"),
        (other, "passed", "has not passed"),
    ):
        capsys.readouterr()
        assert command("serve", served, "--port", server.http.base_url.port, "--report", tmp_path / run) == 2
        assert message in capsys.readouterr().err


def test_sigterm_finishes_what_was_accepted(server):
    """The last test, since it ends the server."""
    with ThreadPoolExecutor(QUEUE) as pool:
        answers = [pool.submit(server.images, PROMPT, n=2, num_inference_steps=50) for _ in range(QUEUE)]
        until(lambda: server.metric("trtcmp_queued_requests") == QUEUE)
        server.process.send_signal(signal.SIGTERM)
        assert [len(answer.result()) for answer in answers] == [2] * QUEUE
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.log.read_text()
