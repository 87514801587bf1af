"""torchrun itself, with its store on loopback alone. Left to itself, it listens on every interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def launcher(ranks):
    """The start of a command. What follows is the same for Python and torchrun, such as -m trtcmp."""
    return [sys.executable, *["-m", __name__, str(ranks)] * (ranks > 1)]


def run(ranks, *command, **environment):
    arguments = [*launcher(ranks), *map(str, command)]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, cwd=ROOT, env=variables, text=True, **pipes) as process:
        try:
            out, errors = process.communicate(timeout=900)
        finally:
            process.terminate()
    return subprocess.CompletedProcess(command, process.returncode, out, errors)


if __name__ == "__main__":
    from torch.distributed import TCPStore
    from torch.distributed.run import main

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    # torchrun's own store for this port is then this one.
    store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    main([f"--master-addr={host}", f"--master-port={port}", f"--nproc-per-node={sys.argv[1]}", *sys.argv[2:]])
