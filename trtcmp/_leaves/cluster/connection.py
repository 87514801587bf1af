"""Starting or joining a Ray cluster, with none of the connections that Ray makes unasked."""

import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from trtcmp._compare.request import Comparison
from trtcmp._util.errors import InputError, install_command

_LOOPBACK = "127.0.0.1"
_CONNECT_S = 10
_OBJECT_STORE_BYTES = 2**30  # a worker has one batch in flight; Ray's default is 30% of the memory
_MAX_TEMP_CHARACTERS = 20  # Ray puts sockets under it, and their paths cannot pass 107 bytes

# Every process of a local cluster inherits these.
_SETTINGS = {
    # Despite its name, on any system: the node is 127.0.0.1, and no address is found by aiming at 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working folder and install its packages again for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


def check_workers(comparison: Comparison) -> None:
    """Refuse a comparison that cannot run on Ray, before any model is loaded."""
    address = comparison.config.ray_address
    if not comparison.on_ray:
        return
    if not all(isinstance(variant.model, str | Path | None) for variant in comparison.variants):
        raise InputError(
            "Workers load the model themselves, so it must be a path or a Hub id, not an object."
        )
    if find_spec("ray") is None:
        raise InputError(f"--workers and --ray-address need Ray. Install it with {install_command('ray')}.")
    if address not in (None, "auto"):  # Ray itself would retry a wrong address for minutes
        try:
            parts = urlsplit(f"//{address}")
            if not parts.hostname or not parts.port or parts.path:
                raise ValueError(address)
            socket.create_connection((parts.hostname, parts.port), _CONNECT_S).close()
        except ValueError:
            raise InputError(f"--ray-address is {address!r}, but must be HOST:PORT or auto.") from None
        except OSError as error:
            raise InputError(
                f"--ray-address: nothing answers at {address} ({error}). Give the head node's address."
            ) from None


@contextmanager
def connected(address: str | None, cpus: int) -> Iterator[ModuleType]:
    """Yield `ray`, joined to `address` or else to a new cluster on loopback, which ends with the block.

    A Python program that is connected to Ray already keeps its own connection.
    """
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, _SETTINGS))
        import ray
        from ray._private import ray_constants

        if ray.is_initialized():
            if address not in (None, "auto", ray.get_runtime_context().gcs_address):
                raise InputError(f"This program is connected to another Ray cluster than {address}.")
            yield ray
            return
        # Ray reads these on import, which may have come earlier.
        for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
            stack.enter_context(patch.object(ray_constants, name, False))
        options = {"address": address} if address else _local_options(stack, cpus)
        if threading.current_thread() is threading.main_thread():  # Ray sets a handler and leaves it
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
        stack.callback(ray.shutdown, wait_for_processes=True)
        try:
            ray.init(**options, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray raises even the base class
            action = f"join {address} (this machine must be one of its nodes)" if address else "start"
            raise InputError(f"Ray could not {action}: {error}") from error
        yield ray


def _local_options(stack: ExitStack, cpus: int) -> dict[str, Any]:
    """Return the arguments of `ray.init` for a cluster on loopback. `stack` cleans up after it."""
    from ray._private.node import Node

    parent = None if len(tempfile.gettempdir()) <= _MAX_TEMP_CHARACTERS else "/tmp"
    folder = stack.enter_context(tempfile.TemporaryDirectory("", "ray", parent, ignore_cleanup_errors=True))

    def no_api_server(node: Node, **_: object) -> None:
        # ray.shutdown() does not know of a node whose start failed or was interrupted.
        stack.callback(node.kill_all_processes, check_alive=False, allow_graceful=True, wait=True)

    # With the dashboard and usage statistics both off, Ray still starts this server for its statistics
    # module, which asks three clouds' metadata addresses where it runs. No setting stops that, and tasks
    # do not need the server. A Ray without the method fails here, before any process starts.
    stack.enter_context(patch.object(Node, "start_api_server", no_api_server))
    # Workers on a CPU have the driver's number of threads, and must not spin on each other's cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    return {
        "address": "local",  # whatever RAY_ADDRESS says
        "num_cpus": cpus,
        "resources": {"TPU": 0},  # to describe a TPU, Ray would ask the metadata address too
        "include_dashboard": False,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "_node_ip_address": _LOOPBACK,
        "_temp_dir": folder,
    }
