"""The HTTP routes and their metrics. They run on the event loop, and leave the engines to the worker."""

import asyncio
import base64
import hmac
import io
import re
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    generate_latest,
)
from pydantic import JsonValue
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from trtcmp._leaves.server.fields import ImageFields
from trtcmp._leaves.server.loras import LoraFile, LoraFolder
from trtcmp._leaves.server.metrics import Metrics
from trtcmp._leaves.server.pictures import REFERENCE, Edit
from trtcmp._leaves.server.queue import LoraCheck, RequestQueue, SampleRequest
from trtcmp._leaves.server.refusals import ENGINES_BROKEN, Refusal
from trtcmp._leaves.server.requests import plan_images, plan_video
from trtcmp._leaves.server.sizes import ServedSizes
from trtcmp._leaves.server.uploads import read_edit, read_generation, read_video
from trtcmp._leaves.server.videos import VideoJobs
from trtcmp._runtime.config import RunConfig

_LISTING_S = 60  # how long a listing waits for adapters to be checked

_CLIENT_CLOSED = 499  # nginx's status for a client that closed its connection
_OPENAI_MODEL = re.compile("(dall-e|gpt-image|chatgpt-image)-.*")  # clients may be fixed to one of these
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
_HOLE_REFUSED = (
    "image has a transparent part, which marks what to repaint, but this model cannot repaint that part "
    "alone. Send an opaque image."
)


@dataclass
class Service:
    """The server's routes, and the state that they share with the engines' thread."""

    run_config: RunConfig
    name: str  # of the model, for clients
    queue: RequestQueue
    api_key: str | None
    max_queue: int
    sizes: ServedSizes
    loras: LoraFolder
    edits_only: bool = False  # the engines start from an image, and the server has none of its own
    status: Literal["starting", "ok", "failed"] = "starting"
    accepted: int = 0  # requests that are accepted and not yet answered
    metrics: Metrics = field(default_factory=Metrics)
    videos: VideoJobs | None = None  # for a model that makes video

    def app(self) -> FastAPI:
        """Build the ASGI app. The API key guards the /v1 routes, and not /health or /metrics."""
        app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(self._authorize)])
        for error_class in (Refusal, HTTPException, Exception):
            app.add_exception_handler(error_class, _error_response)
        app.get("/health")(self._health)
        app.get("/metrics")(self._metrics)
        guarded.get("/models")(self._models)
        guarded.get("/models/{name:path}")(self._one_model)
        if self.videos:
            guarded.post("/videos")(self._create_video)
            self.videos.add_routes(guarded)
            guarded.post("/images/{rest}")(_refusing("This model makes video. Use /v1/videos."))
        else:
            guarded.post("/images/generations")(self._generations)
            guarded.post("/images/edits")(self._edits)
            guarded.post("/videos")(_refusing("This model makes images. Use /v1/images/generations."))
        app.include_router(guarded, prefix="/v1")
        self.metrics.queued.set_function(lambda: self._unanswered)
        self._model: dict[str, object] = {
            "id": self.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "trtcmp",
            "variant": self.run_config.name,
            "runtime": self.run_config.runtime,
            "sizes": str(self.sizes),
            "files": self.run_config.files(),
        }
        if self.sizes.frames:
            self._model["frames"] = self.sizes.frames
        return app

    @property
    def _unanswered(self) -> int:
        """Count the requests that hold a place in the queue, which a video does until its file is written."""
        return self.accepted + (self.videos.unfinished if self.videos else 0)

    def check_loras(self, files: Sequence[LoraFile]) -> list[Future[bool]]:
        """Queue a check of each adapter that is new or has been replaced, and return those not done."""
        for file in files:
            if file not in self.loras.checks:
                self.queue.add_check(LoraCheck(file, self.loras.checks.setdefault(file, Future())))
        return [check for file in files if not (check := self.loras.checks[file]).done()]

    async def _authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        token = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if self.api_key and not hmac.compare_digest(token, self.api_key.encode()):
            raise Refusal(401, "Give the server's key, as Authorization: Bearer KEY.", code="invalid_api_key")

    async def _health(self) -> Response:
        state = {"status": self.status, "runtime": self.run_config.runtime}
        return JSONResponse(state, 200 if self.status == "ok" else 503)

    async def _metrics(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._model | {"loras": await self._lora_names()}]})

    async def _one_model(self, name: str) -> Response:
        if name not in (self.name, self.run_config.name) and not _OPENAI_MODEL.fullmatch(name):
            message = f"There is no model {name!r:.80}. This server's is {self.name!r}."
            raise Refusal(404, message, "model", "model_not_found")
        return JSONResponse(self._model | {"loras": await self._lora_names()})

    async def _lora_names(self) -> list[str]:
        """List the adapters that are known to be servable, after waiting a while for the others' checks."""
        files = await asyncio.to_thread(self.loras.files)
        if (unfinished := self.check_loras(files)) and self.status == "ok":
            await asyncio.wait(list(map(asyncio.wrap_future, unfinished)), timeout=_LISTING_S)
        return [file.name for file in files if self.loras.can_serve(file)]

    async def _generations(self, request: Request) -> Response:
        async def answer() -> Response:
            fields = await read_generation(request)
            if self.edits_only:
                raise Refusal(400, "This model starts from an image. Send one to /v1/images/edits.", "image")
            return await self._images(request, fields, None)

        return await self._admit("generations", answer)

    async def _edits(self, request: Request) -> Response:
        async def answer() -> Response:
            with tempfile.TemporaryDirectory(prefix="trtcmp-edit-") as folder:
                fields, edit = await read_edit(request, Path(folder))
                try:
                    return await self._images(request, fields, edit)
                except Refusal as refusal:
                    if refusal.param != "mask" or not edit.mask_is_hole:
                        raise
                    raise Refusal(400, _HOLE_REFUSED, "image") from None

        return await self._admit("edits", answer)

    async def _create_video(self, request: Request) -> Response:
        async def answer() -> Response:
            assert self.videos is not None
            with self.videos.new_folder() as folder:
                fields, start = await read_video(request, folder)
                if self.edits_only and not start:
                    raise Refusal(
                        400, f"This model starts from an image. Send one as {REFERENCE}.", REFERENCE
                    )
                plan = await asyncio.to_thread(
                    plan_video, self.run_config, self.sizes, self.loras, fields, start
                )
                return JSONResponse(self.videos.start(folder, plan))

        return await self._admit("videos", answer)

    async def _admit(self, route: str, answer: Callable[[], Awaitable[Response]]) -> Response:
        """Run `answer` if the server is ready and has room, and count the outcome.

        A request takes its place before its body is read, so the queue's limit also bounds uploads.
        """
        start, status = time.monotonic(), 500
        self.accepted += 1
        try:
            if self.status == "starting":
                raise Refusal(503, "The server is still starting. Wait for /health.")
            if self.status == "failed":
                raise Refusal(503, ENGINES_BROKEN)
            if self._unanswered > self.max_queue:
                full = f"The queue is at its limit of {self.max_queue} requests. Try again later."
                raise Refusal(429, full, code="rate_limit_exceeded")
            response, status = await answer(), 200
            if not self.videos:  # a video is timed when its file is written
                self.metrics.request_s.observe(time.monotonic() - start)
            return response
        except ClientDisconnect:
            return Response(status_code=(status := _CLIENT_CLOSED))
        except Refusal as refusal:
            status = refusal.status
            raise
        finally:
            self.accepted -= 1
            self.metrics.requests.labels(route, status).inc()

    async def _images(self, request: Request, fields: ImageFields, edit: Edit | None) -> Response:
        """Queue a request's images, wait for them, and return them in the shape of OpenAI's response."""
        plan = await asyncio.to_thread(plan_images, self.run_config, self.sizes, self.loras, fields, edit)
        images = [SampleRequest(plan.settings, sample) for sample in plan.samples]
        self.queue.add(images)
        results = await _await_images(request, images)
        with self.metrics.stage_s.labels("file_encoding").time():
            encoded = await asyncio.to_thread(lambda: [_encode(pixels, fields) for pixels in results])
        height, width, _ = results[0].shape
        notices = dict.fromkeys([*plan.notices, *(notice for image in images for notice in image.notices)])
        body = {
            "created": int(time.time()),
            "data": [
                item | {"seed": sample.seed} for item, sample in zip(encoded, plan.samples, strict=True)
            ],
            "model": self.name,
            "output_format": fields.output_format,
            "size": f"{width}x{height}",
        }
        return JSONResponse(body | ({"warnings": list(map(asdict, notices))} if notices else {}))


def _refusing(message: str) -> Callable[[], Awaitable[Response]]:
    """Return a route for the kind of output that this model does not make."""

    async def route() -> Response:
        raise Refusal(400, message, "model")

    return route


async def _await_images(request: Request, images: Sequence[SampleRequest]) -> list[np.ndarray]:
    """Wait for the images. Those not yet started are withdrawn if one fails or the client disconnects."""
    futures = [asyncio.wrap_future(image.pixels) for image in images]
    results = asyncio.gather(*futures)
    disconnect = asyncio.ensure_future(request.receive())  # nothing else can arrive after the body
    try:
        await asyncio.wait((results, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if not results.done():
            results.add_done_callback(asyncio.Future.exception)  # or asyncio logs it as never retrieved
            raise ClientDisconnect
        return results.result()
    finally:
        disconnect.cancel()
        for future in futures:
            future.cancel()


def _encode(pixels: np.ndarray, fields: ImageFields) -> dict[str, JsonValue]:
    """Encode an image as the request asks: in base64, or as a data URL."""
    kind, file = fields.output_format, io.BytesIO()
    Image.fromarray(pixels).save(file, kind, compress_level=3, quality=fields.output_compression)
    text = base64.b64encode(file.getbuffer()).decode()
    is_url = fields.response_format == "url"
    return {fields.response_format: f"data:image/{kind};base64,{text}" if is_url else text}


async def _error_response(request: Request, error: Exception) -> Response:
    """Answer any exception in the shape of OpenAI's errors. An unexpected one reveals nothing."""
    if isinstance(error, HTTPException):
        return JSONResponse(Refusal(error.status_code, error.detail).body(), error.status_code, error.headers)
    refusal = (
        error if isinstance(error, Refusal) else Refusal(500, "The server failed. Its log has the cause.")
    )
    return JSONResponse(refusal.body(), refusal.status, _HEADERS.get(refusal.status))
