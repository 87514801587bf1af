"""The HTTP routes and their metrics. They run on the event loop, and leave the engines to the worker."""

import asyncio
import base64
import hmac
import io
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from trtcmp._leaves.server.queue import ImageRequest, RequestQueue
from trtcmp._leaves.server.requests import BROKEN, Fields, Refusal, offered, read_order, served_sizes
from trtcmp._leaves.server.uploads import read_form, read_json
from trtcmp._runtime.config import RunConfig

_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)

_LEFT = 499  # nginx's status for a client that closed its connection
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("trtcmp_requests", "Requests for images.", ["route", "status"], registry=own)
        self.request_s = Histogram(
            "trtcmp_request_seconds", "From arrival to images, with the wait.", buckets=_SECONDS, registry=own
        )
        self.queued = Gauge("trtcmp_queued_requests", "Accepted, and not yet answered.", registry=own)
        self.batch_images = Histogram(
            "trtcmp_batch_images", "Images in a batch.", buckets=(1, 2, 4, 8, 16, 32), registry=own
        )
        self.batch_s = Histogram("trtcmp_batch_seconds", "To make a batch.", buckets=_SECONDS, registry=own)


@dataclass
class Service:
    spec: RunConfig
    waiting: RequestQueue
    api_key: str | None
    max_queue: int
    lora_dir: Path | None
    edits_only: bool = False  # the engines start from a picture, and the server has none of its own
    status: Literal["starting", "ok", "failed"] = "starting"
    accepted: int = 0  # and not yet answered
    metrics: Metrics = field(default_factory=Metrics)

    def app(self) -> FastAPI:
        app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(self._authorize)])
        for kind in (Refusal, HTTPException, Exception):
            app.add_exception_handler(kind, _error_response)
        app.get("/health")(self._health)
        app.get("/metrics")(self._metrics)
        guarded.get("/models")(self._models)
        guarded.post("/images/generations")(self._generations)
        guarded.post("/images/edits")(self._edits)
        app.include_router(guarded, prefix="/v1")
        self.metrics.queued.set_function(lambda: self.accepted)
        self._model = {
            "id": self.spec.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "trtcmp",
            "runtime": self.spec.runtime,
            "sizes": served_sizes(self.spec),
            "files": self.spec.files(),
        }
        return app

    async def _authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if self.api_key and not hmac.compare_digest(given, self.api_key.encode()):
            raise Refusal(401, "Give the server's key, as Authorization: Bearer KEY.", code="invalid_api_key")

    async def _health(self) -> Response:
        state = {"status": self.status, "runtime": self.spec.runtime}
        return JSONResponse(state, 200 if self.status == "ok" else 503)

    async def _metrics(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> Response:
        return JSONResponse(
            {"object": "list", "data": [self._model | {"loras": list(offered(self.lora_dir))}]}
        )

    async def _generations(self, request: Request) -> Response:
        async def answer() -> Response:
            fields = await read_json(request)
            if self.edits_only:
                raise Refusal(400, "This model starts from a picture. Send one to /v1/images/edits.", "image")
            return await self._images(request, fields, {})

        return await self._admitted("generations", answer)

    async def _edits(self, request: Request) -> Response:
        async def answer() -> Response:
            with tempfile.TemporaryDirectory(prefix="trtcmp-edit-") as folder:
                return await self._images(request, *await read_form(request, Path(folder)))

        return await self._admitted("edits", answer)

    async def _admitted(self, route: str, answer: Callable[[], Awaitable[Response]]) -> Response:
        """A request takes its place before its body is read, so the queue's limit bounds those too."""
        start, status = time.monotonic(), 500
        self.accepted += 1
        try:
            if self.status == "starting":
                raise Refusal(503, "The server is still starting. Wait for /health.")
            if self.status == "failed":
                raise Refusal(503, BROKEN)
            if self.accepted > self.max_queue:
                full = f"The queue is at its limit of {self.max_queue} requests. Try again later."
                raise Refusal(429, full, code="rate_limit_exceeded")
            response, status = await answer(), 200
            self.metrics.request_s.observe(time.monotonic() - start)
            return response
        except ClientDisconnect:
            return Response(status_code=(status := _LEFT))
        except Refusal as refusal:
            status = refusal.status
            raise
        finally:
            self.accepted -= 1
            self.metrics.requests.labels(route, status).inc()

    async def _images(self, request: Request, fields: Fields, pictures: Mapping[str, str]) -> Response:
        settings, samples = await asyncio.to_thread(read_order, self.spec, self.lora_dir, fields, pictures)
        images = [ImageRequest(settings, sample) for sample in samples]
        self.waiting.add(images)
        made = await _unless_left(request, images)
        encoded = await asyncio.to_thread(lambda: [_encoded(pixels, fields) for pixels in made])
        height, width, _ = made[0].shape
        data = [
            {"b64_json": text, "seed": sample.seed} for text, sample in zip(encoded, samples, strict=True)
        ]
        about = {"output_format": fields.output_format or "png", "size": f"{width}x{height}"}
        return JSONResponse({"created": int(time.time()), "data": data, **about})


async def _unless_left(request: Request, images: Sequence[ImageRequest]) -> list[np.ndarray]:
    """Those that still wait are withdrawn if the client leaves, or if one of the others fails."""
    each = [asyncio.wrap_future(image.pixels) for image in images]
    made = asyncio.gather(*each)
    left = asyncio.ensure_future(request.receive())  # after the body, all that can come is a disconnect
    events: list[asyncio.Future[Any]] = [made, left]
    try:
        await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
        if not made.done():
            made.add_done_callback(asyncio.Future.exception)  # or asyncio logs that nobody asked for it
            raise ClientDisconnect
        return made.result()
    finally:
        left.cancel()
        for future in each:
            future.cancel()


def _encoded(pixels: np.ndarray, fields: Fields) -> str:
    quality = 100 if fields.output_compression is None else fields.output_compression
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, fields.output_format or "png", compress_level=3, quality=quality)
    return base64.b64encode(file.getbuffer()).decode()


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse(Refusal(error.status_code, error.detail).body(), error.status_code, error.headers)
    refusal = (
        error if isinstance(error, Refusal) else Refusal(500, "The server failed. Its log has the cause.")
    )
    return JSONResponse(refusal.body(), refusal.status, _HEADERS.get(refusal.status))
