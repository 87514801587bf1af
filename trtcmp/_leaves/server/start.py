"""Starting and stopping the server. HTTP runs on a thread of its own, and the engines on the main one."""

import importlib.util
import ipaddress
import os
import re
import signal
import socket
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from trtcmp._config.commands import API_KEY_VARIABLE, ServeConfig
from trtcmp._config.sampling import FILE_FIELDS, Sample, flag
from trtcmp._core.inputs.prompts import builtin_prompts
from trtcmp._leaves.deployment.choices import serving_config
from trtcmp._leaves.deployment.verify import require_passed
from trtcmp._leaves.server.loras import LoraFolder
from trtcmp._leaves.server.queue import LoraCheck, RequestQueue, batch_sizes
from trtcmp._leaves.server.sizes import ServedSizes
from trtcmp._runtime.config import RunConfig, require_swapping
from trtcmp._util.console import announced, say, warn
from trtcmp._util.errors import InputError, StageError, install_command
from trtcmp._util.store import GIB

if TYPE_CHECKING:
    from trtcmp._leaves.server.routes import Service

_PACKAGES = ("fastapi", "uvicorn", "prometheus_client", "python_multipart")
_EXIT_DELAY_S = 3  # how long /health reports broken engines before the server exits


def serve(config: ServeConfig) -> None:
    """Serve one variant until a signal stops the server or the engines break."""
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise InputError(f"serve needs {missing[0]}. Install it with {install_command('serve')}.")
    _check_api_key(config.api_key)
    if (name := config.served_model_name) is not None and not (name.strip() and name.isprintable()):
        raise InputError(f"--served-model-name is {name!r}, but must be printable text, and not empty.")
    os.environ["HF_HUB_OFFLINE"] = "1"  # read when the Hub's library is first imported
    run_config = serving_config(config)
    _check_video_options(config, run_config)
    if lora_dir := None if config.lora_dir is None else Path(config.lora_dir).expanduser().resolve():
        require_swapping(run_config.bundle, "--lora-dir")
        if not config.lora_dir or not lora_dir.is_dir():
            raise InputError(f"--lora-dir is {config.lora_dir!r}, which is not a folder.")
    if config.report:
        for sentence in require_passed(run_config, config.report, lora_dir):
            say(sentence)
    build_inputs = [
        name for name in FILE_FIELDS if getattr(run_config.sampling, name) and not config.sampling.get(name)
    ]
    run_config = _without_build_inputs(run_config, build_inputs)
    import uvicorn

    from trtcmp._leaves.server.routes import Service
    from trtcmp._leaves.server.videos import VideoJobs

    served = run_config.bundle.manifest.served
    queue = RequestQueue(batch_sizes(*served["batch_size"]))
    service = Service(
        run_config,
        name or run_config.name,
        queue,
        config.api_key,
        config.max_queue,
        ServedSizes(served["width"], served["height"], frames=served.get("num_frames")),
        LoraFolder(lora_dir),
        edits_only="image" in build_inputs or "mask_image" in build_inputs,
    )
    service.check_loras(service.loras.files())
    storage = tempfile.TemporaryDirectory(prefix="trtcmp-videos-", ignore_cleanup_errors=True)
    if service.sizes.frames:
        limits = config.video_expiry, config.video_storage * GIB
        service.videos = VideoJobs(
            run_config, service.name, queue, service.metrics, Path(storage.name), *limits
        )
    server = uvicorn.Server(uvicorn.Config(service.app(), log_level="warning", ws="none", lifespan="off"))

    def answer_http(listener: socket.socket) -> None:
        try:
            server.run([listener])  # which returns once every accepted request has its answer
        finally:
            queue.close()

    def stop(number: int, frame: FrameType | None) -> None:
        if service.status == "starting":
            sys.exit(0)
        server.handle_exit(number, frame)

    with storage, _listen(config.host, config.port, guarded=bool(config.api_key)) as listener:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
        threading.Thread(target=answer_http, args=[listener], daemon=True).start()
        _run_engines(service, threading.Timer(_EXIT_DELAY_S, setattr, [server, "should_exit", True]))
    if not server.should_exit:
        raise StageError("The HTTP server stopped by itself. Its messages are above.")


def _check_api_key(key: str | None) -> None:
    """Refuse an unusable key. An empty one, as from an unset shell variable, must not open the server."""
    if key is None and os.environ.get(API_KEY_VARIABLE) == "":
        raise InputError(f"{API_KEY_VARIABLE} is empty. Set it to the key, or unset it to serve without one.")
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise InputError("--api-key must be printable ASCII with no spaces, and cannot be empty.")


def _check_video_options(config: ServeConfig, run_config: RunConfig) -> None:
    """Refuse a video model if no MP4 can be written, and the options for videos with any other."""
    if "num_frames" not in run_config.bundle.manifest.served:
        for name in sorted({"video_expiry", "video_storage"} & config.model_fields_set):
            raise InputError(f"{flag(name)} would have no effect: this model makes images. Leave it out.")
    elif importlib.util.find_spec("imageio_ffmpeg") is None:
        raise InputError(f"Serving video needs ffmpeg. Install it with {install_command('video')}.")


def _without_build_inputs(run_config: RunConfig, inputs: list[str]) -> RunConfig:
    """Keep the files that were given to `build` out of clients' images, since they may be private.

    The build's --image stays, but only to warm up: every request must then bring an image of its own.
    """
    for name in {"control_image", "ip_adapter_image"}.intersection(inputs):
        raise InputError(
            "Every image of this model follows an input image that requests cannot bring. Give it as "
            f"{flag(name)}: the one from the build is not used, since it may be private."
        )
    return (
        replace(run_config, sampling=run_config.sampling.with_(latents=None))
        if "latents" in inputs
        else run_config
    )


def _listen(host: str, port: int, *, guarded: bool) -> socket.socket:
    """Open the port. This comes before loading the model, so that a port in use is refused at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # asyncio turns Nagle's delay off only on a socket that names its protocol.
        listener = socket.socket(
            family, kind, protocol, socket.create_server(address, family=family).detach()
        )
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host!r}, port {port}: {error}. Check --host and --port."
        ) from None
    host, port = listener.getsockname()[:2]
    if not guarded and not ipaddress.ip_address(host).is_loopback:
        warn(f"Whoever can reach {host} can make images here. Give --api-key.")
    say(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}")
    return listener


def _run_engines(service: "Service", shutdown: threading.Timer) -> None:
    """Make images until the HTTP server has stopped. `shutdown` is started if the engines stop working."""
    from trtcmp._leaves.server.worker import BatchWorker, frame_step, size_step
    from trtcmp._runtime.host_pipeline import Pipelines
    from trtcmp._runtime.runner import open_runner

    run_config, metrics, pipelines = service.run_config, service.metrics, Pipelines([service.run_config])
    (sample,) = pipelines.checked([Sample(0, 0, builtin_prompts("evaluation")[0].text)], prompts_given=False)
    with open_runner(run_config, pipelines.of(run_config)) as runner:
        worker = BatchWorker(runner, run_config, sample, metrics.observe_stages)
        service.sizes = replace(
            service.sizes, step=size_step(runner.pipeline), frame_step=frame_step(runner.pipeline)
        )
        with announced("Warming up"):
            for size in service.queue.sizes:
                worker.self_test(size)
        service.status = "ok"
        say(f"Serving {run_config.name} on {run_config.runtime}")
        while work := service.queue.take():
            if isinstance(work, LoraCheck):
                work.passed.set_result(worker.can_serve(work.file))
            else:
                for request in work:
                    metrics.stage_s.labels("queue").observe(time.monotonic() - request.queued_at)
                metrics.batch_images.observe(len(work))
                with metrics.batch_s.time():
                    worker.answer(work)
            if worker.broken and service.status == "ok":
                service.status = "failed"
                shutdown.start()
    if worker.broken:
        raise StageError("The engines stopped working, for the reason above. Start the server again.")
