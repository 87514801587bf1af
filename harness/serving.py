"""`trtcmp serve` as a real process, on a free port of the loopback interface."""

import base64
import io
import re
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import numpy as np
import openai
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from harness import torchrun

KEY = "s3cret"


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    http: httpx2.Client  # with the key
    client: openai.OpenAI
    first_health: int  # the status of /health as soon as the port was open

    def images(self, prompt, *, image=None, **fields):
        """Request images, and return them in levels of 255. Fields that are not OpenAI's go in the body."""
        arguments = {
            name: fields.pop(name) for name in ("n", "size", "mask", "output_format") if name in fields
        }
        arguments |= {"prompt": prompt, "extra_body": fields}
        answer = (
            self.client.images.edit(image=image, **arguments)
            if image
            else self.client.images.generate(**arguments)
        )
        files = [io.BytesIO(base64.b64decode(item.b64_json)) for item in answer.data]
        return [np.asarray(Image.open(file), dtype=float) for file in files]

    def metric(self, name, **labels):
        """Return the sum of a Prometheus metric's samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def until(condition, seconds=120):
    """Poll `condition` until it is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def serving(bundle, log, *flags, port=0, ranks=1, module="trtcmp"):
    """Start a server and yield it once it is ready. `module` is run in place of trtcmp's command line."""
    words = [
        *torchrun.launcher(ranks),
        "-m",
        module,
        "serve",
        bundle,
        "--port",
        port,
        "--api-key",
        KEY,
        *flags,
    ]
    with log.open("w") as file:
        process = subprocess.Popen([*map(str, words)], stdout=file, stderr=file, cwd=torchrun.ROOT)

    def logged(pattern):
        assert process.poll() is None, log.read_text()
        return re.search(pattern, log.read_text())

    try:
        url = until(lambda: logged(r"Listening on (http://127\.0\.0\.1:\d+)\n"))[1]
        headers = {"Authorization": f"Bearer {KEY}"}
        with httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=300) as http:
            first_health = http.get("/health").status_code
            until(lambda: logged("Serving "))
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=http)
            yield Server(process, log, http, client, first_health)
    finally:
        process.terminate() if ranks > 1 else process.kill()  # torchrun must end its ranks
        process.wait()
