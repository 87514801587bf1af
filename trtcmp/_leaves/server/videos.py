"""Video jobs: their progress, their files, and the routes that read and delete them.

A video takes minutes, so a request only starts a job. Everything here runs on the event loop, except the
encoding of a file, which has a thread so that the engines can go on with the next video.
"""

import asyncio
import secrets
import shutil
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from trtcmp._core.inputs.media import DEFAULT_FPS, save_mp4
from trtcmp._leaves.server.metrics import Metrics
from trtcmp._leaves.server.queue import RequestQueue, SampleRequest
from trtcmp._leaves.server.refusals import Refusal
from trtcmp._leaves.server.requests import Plan, default_size
from trtcmp._leaves.server.sizes import spelt
from trtcmp._runtime.config import RunConfig
from trtcmp._util.console import warn

MAX_KEPT_JOBS = 1000
_FILE = "video.mp4"


@dataclass(eq=False)
class _Job:
    """One video. Its folder holds the image that it starts from, and later only its file."""

    folder: Path
    description: dict[str, object]  # the fields of OpenAI's video object that do not follow from `request`
    request: SampleRequest | None  # None once it has finished, so that its frames are freed
    task: "asyncio.Task[None]" = field(init=False)
    expiry: asyncio.TimerHandle | None = None
    file_bytes: int = 0

    def as_json(self) -> dict[str, object]:
        if self.request is None:
            return self.description
        started = self.request.pixels.running() or self.request.pixels.done()
        status = "in_progress" if started else "queued"
        return self.description | {"status": status, "progress": int(99 * self.request.progress)}


@dataclass
class VideoJobs:
    """The jobs of one server. A finished one is kept for `keep_s`, or until newer ones need its room."""

    run_config: RunConfig
    model_name: str
    queue: RequestQueue
    metrics: Metrics
    folder: Path
    keep_s: float
    max_bytes: float
    _jobs: dict[str, _Job] = field(default_factory=dict)  # by id, the oldest first

    @property
    def unfinished(self) -> int:
        return sum(job.request is not None for job in self._jobs.values())

    def add_routes(self, router: APIRouter) -> None:
        router.get("/videos")(self._list)
        router.get("/videos/{video_id}")(self._retrieve)
        router.get("/videos/{video_id}/content")(self._content)
        router.delete("/videos/{video_id}")(self._delete)

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        """Yield a folder that is named with a new id, and remove it unless a job has started in it."""
        (folder := self.folder / f"video_{secrets.token_hex(16)}").mkdir()
        try:
            yield folder
        finally:
            if folder.name not in self._jobs:
                shutil.rmtree(folder, ignore_errors=True)

    def start(self, folder: Path, plan: Plan) -> dict[str, object]:
        """Queue a video, and return its description."""
        sampling, (sample,) = plan.settings.sampling, plan.samples
        width, height = default_size(self.run_config)
        frames = sampling.num_frames or self.run_config.bundle.manifest.served["num_frames"][0]
        fps = sampling.fps or DEFAULT_FPS
        description: dict[str, object] = {
            "id": folder.name,
            "object": "video",
            "model": self.model_name,
            "prompt": sample.prompt,
            "seed": sample.seed,
            "size": spelt((sampling.width or width, sampling.height or height)),
            "seconds": f"{frames / fps:.4g}",
            "num_frames": frames,
            "fps": fps,
            "created_at": int(time.time()),
            **dict.fromkeys(("completed_at", "expires_at", "error")),
        }
        request = SampleRequest(plan.settings, sample, notices=list(plan.notices))
        job = self._jobs[folder.name] = _Job(folder, description, request)
        queued = job.as_json()
        self.queue.add([request])
        job.task = asyncio.create_task(self._make(job, request))
        return queued

    async def _make(self, job: _Job, request: SampleRequest) -> None:
        """Wait for a job's frames, write its file, and record how it ended."""
        outcome: dict[str, object] = {"status": "completed", "progress": 100}
        try:
            frames = await asyncio.wrap_future(request.pixels)
            with self.metrics.stage_s.labels("file_encoding").time():
                await asyncio.to_thread(
                    save_mp4, list(frames), job.folder / _FILE, request.settings.sampling.fps
                )
            job.file_bytes = (job.folder / _FILE).stat().st_size
            self.metrics.request_s.observe(time.monotonic() - request.queued_at)
        except asyncio.CancelledError:  # it was deleted while it waited, or the server is stopping
            request.abandoned = True
            raise
        except Exception as error:
            outcome = {"status": "failed", "progress": 0, "error": _error_of(error)}
        finally:
            if job.folder.name not in self._jobs:  # it was deleted while its files were in use
                shutil.rmtree(job.folder, ignore_errors=True)
        if job.folder.name in self._jobs:
            self._finish(
                job, outcome | ({"warnings": list(map(asdict, request.notices))} if request.notices else {})
            )

    def _finish(self, job: _Job, outcome: dict[str, object]) -> None:
        """Keep a finished job, and make room for it by removing the oldest."""
        now = time.time()
        job.description |= outcome | {"completed_at": int(now), "expires_at": int(now + self.keep_s)}
        job.request = None
        job.expiry = asyncio.get_running_loop().call_later(self.keep_s, self._remove, job)
        for upload in (path for path in job.folder.iterdir() if path.name != _FILE):
            upload.unlink()
        older = [other for other in self._jobs.values() if other.request is None and other is not job]
        while older and (
            len(older) >= MAX_KEPT_JOBS
            or job.file_bytes + sum(other.file_bytes for other in older) > self.max_bytes
        ):
            self._remove(older.pop(0))

    def _remove(self, job: _Job) -> None:
        """Forget a job. An unfinished one is withdrawn, and removes its own folder once it has stopped."""
        del self._jobs[job.folder.name]
        if job.expiry:
            job.expiry.cancel()
        if job.request:
            job.request.abandoned = True
            job.request.pixels.cancel()
        else:
            shutil.rmtree(job.folder, ignore_errors=True)

    def _find(self, video_id: str) -> _Job:
        if video_id not in self._jobs:
            message = f"There is no video {video_id!r:.80}. It may have expired, or have been deleted."
            raise Refusal(404, message, "video_id", "not_found")
        return self._jobs[video_id]

    async def _list(self, request: Request) -> Response:
        """List the jobs, a page at a time, with the query parameters that OpenAI has for that."""
        query = request.query_params
        order, limit = query.get("order", "desc"), query.get("limit", "20")
        if order not in ("asc", "desc"):
            raise Refusal(400, "order must be asc or desc.", "order")
        if limit not in map(str, range(1, 101)):
            raise Refusal(400, "limit must be a whole number from 1 to 100.", "limit")
        jobs = list(self._jobs.values())[:: 1 if order == "asc" else -1]
        jobs = jobs[jobs.index(self._find(query["after"])) + 1 :] if "after" in query else jobs
        page = [job.as_json() for job in jobs[: int(limit)]]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
        return JSONResponse({"object": "list", "data": page, "has_more": len(jobs) > len(page), **ends})

    async def _retrieve(self, video_id: str) -> Response:
        return JSONResponse(self._find(video_id).as_json())

    async def _content(self, video_id: str, variant: str = "video") -> Response:
        job = self._find(video_id)
        if variant != "video":
            raise Refusal(400, "variant must be video, since the server makes no other file.", "variant")
        if (status := job.as_json()["status"]) != "completed":
            raise Refusal(409, f"The video has no file, since its status is {status}.", code="not_completed")
        with (job.folder / _FILE).open("rb") as file:  # opened at once, since the job may expire at any time
            return Response(await asyncio.to_thread(file.read), media_type="video/mp4")

    async def _delete(self, video_id: str) -> Response:
        self._remove(self._find(video_id))
        return JSONResponse({"id": video_id, "object": "video.deleted", "deleted": True})


def _error_of(error: Exception) -> dict[str, str | None]:
    """Describe why a job failed, as the error of a request for an image would."""
    if not isinstance(error, Refusal):
        warn(f"A video could not be written.\n{traceback.format_exc()}")
        error = Refusal(500, "The video's file could not be written. The server's log has the cause.")
    fields = error.body()["error"]
    return fields | {"code": fields["code"] or fields["type"]}  # OpenAI's clients expect a code here
