"""From the options of `serve` to its exit. HTTP has a thread of its own; the engines have the main one."""

import importlib.util
import ipaddress
import os
import re
import signal
import socket
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtcmp._config.commands import API_KEY_VARIABLE, ServeConfig
from trtcmp._config.sampling import FILE_FIELDS, Sample, flag
from trtcmp._core.inputs.prompts import builtin_prompts
from trtcmp._leaves.deployment.choices import serving_config
from trtcmp._leaves.server.queue import RequestQueue, batch_sizes
from trtcmp._runtime.config import RunConfig, require_swapping
from trtcmp._util.console import announced, say, warn
from trtcmp._util.errors import InputError, StageError, install_command

if TYPE_CHECKING:
    from trtcmp._leaves.server.routes import Service

_NEEDED = ("fastapi", "uvicorn", "prometheus_client", "python_multipart")
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_LAST_WORDS_S = 3  # for which /health reports a failure, before the server exits


def serve(config: ServeConfig) -> None:
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise InputError(f"serve needs {missing[0]}. Install it with {install_command('serve')}.")
    _check_api_key(config.api_key)
    os.environ["HF_HUB_OFFLINE"] = "1"  # read when the Hub's library is first imported
    spec = serving_config(config)
    if "num_frames" in spec.bundle.manifest.served:
        raise InputError(
            f"{spec.bundle.root} makes video, and the API has only images. Use `trtcmp generate`."
        )
    if lora_dir := None if config.lora_dir is None else Path(config.lora_dir).expanduser().resolve():
        require_swapping(spec.bundle, "--lora-dir")
        if not config.lora_dir or not lora_dir.is_dir():
            raise InputError(f"--lora-dir is {config.lora_dir!r}, which is not a folder.")
    of_the_build = [
        name for name in FILE_FIELDS if getattr(spec.sampling, name) and not config.sampling.get(name)
    ]
    spec = _without_build_inputs(spec, of_the_build)
    import uvicorn

    from trtcmp._leaves.server.routes import Service

    waiting = RequestQueue(batch_sizes(*spec.bundle.manifest.served["batch_size"]))
    edits_only = "image" in of_the_build or "mask_image" in of_the_build
    service = Service(spec, waiting, config.api_key, config.max_queue, lora_dir, edits_only)
    server = uvicorn.Server(uvicorn.Config(service.app(), log_level="warning", ws="none", lifespan="off"))

    def answer_http(listener: socket.socket) -> None:
        try:
            server.run([listener])  # which returns once every accepted request has its answer
        finally:
            waiting.close()

    def stop(number: int, frame: Any) -> None:
        if service.status == "starting":
            sys.exit(0)
        server.handle_exit(number, frame)

    with _listener(config.host, config.port, guarded=bool(config.api_key)) as listener:
        for number in _SIGNALS:
            signal.signal(number, stop)
        threading.Thread(target=answer_http, args=[listener], daemon=True).start()
        _work(service, threading.Timer(_LAST_WORDS_S, setattr, [server, "should_exit", True]))
    if not server.should_exit:
        raise StageError("The HTTP server stopped by itself. Its messages are above.")


def _check_api_key(key: str | None) -> None:
    """An empty one, as from a variable that was never set, must not start an open server."""
    if key is None and os.environ.get(API_KEY_VARIABLE) == "":
        raise InputError(f"{API_KEY_VARIABLE} is empty. Set it to the key, or unset it to serve without one.")
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise InputError("--api-key must be printable ASCII with no spaces, and cannot be empty.")


def _without_build_inputs(spec: RunConfig, inputs: list[str]) -> RunConfig:
    """No client's image may come from a file that was given to `build`. Its picture only warms up."""
    for name in {"control_image", "ip_adapter_image"}.intersection(inputs):
        raise InputError(
            "Every image of this model follows a picture that requests cannot bring. Give it as "
            f"{flag(name)}: the one from the build is not used, since it may be private."
        )
    return replace(spec, sampling=spec.sampling.with_(latents=None)) if "latents" in inputs else spec


def _listener(host: str, port: int, *, guarded: bool) -> socket.socket:
    """Opened before the model is, so that a port which is taken is refused at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # With its protocol named, or asyncio would leave Nagle's delay on every connection.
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


def _work(service: "Service", shutdown: threading.Timer) -> None:
    """Make images until the HTTP server has stopped. `shutdown` is started if the engines stop working."""
    from trtcmp._leaves.server.worker import BatchWorker
    from trtcmp._runtime.host_pipeline import Pipelines
    from trtcmp._runtime.runner import open_runner

    spec, metrics, pipelines = service.spec, service.metrics, Pipelines([service.spec])
    (sample,) = pipelines.checked([Sample(0, 0, builtin_prompts("evaluation")[0].text)], prompts_given=False)
    with open_runner(spec, pipelines.of(spec)) as runner:
        worker = BatchWorker(runner, spec, sample)
        with announced("Warming up"):
            for size in service.waiting.sizes:
                worker.try_out(size)
        service.status = "ok"
        say(f"Serving {spec.name} on {spec.runtime}")
        while batch := service.waiting.take():
            metrics.batch_images.observe(len(batch))
            with metrics.batch_s.time():
                worker.answer(batch)
            if worker.broken and service.status == "ok":
                service.status = "failed"
                shutdown.start()
    if worker.broken:
        raise StageError("The engines stopped working, for the reason above. Start the server again.")
