"""Running a stage in a child process: its memory comes back, and its crash is survived."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trtcmp._util.console import quiet_libraries
from trtcmp._util.errors import StageError, TrtcmpError

Host = Callable[..., Any]
Caller = Callable[..., Any]  # call(what is being done, method, *arguments)

_PR_SET_PDEATHSIG = 1
# By default glibc keeps blocks of up to 32 MiB on its heap, where a model's freed weights stay resident.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


@contextmanager
def child(target: Host, *arguments: Any) -> Iterator[Caller]:
    """Call methods of `target(*arguments)` in a process that starts with the first call.

    `target` is a module's own function. It imports what it returns, so that only the child pays for that.
    """
    process: subprocess.Popen[bytes] | None = None

    def call(doing: str, method: str, *given: Any) -> Any:
        nonlocal process
        if process is None:
            # -P keeps a stray onnx.py in the user's folder from being imported.
            command = [sys.executable, "-P", "-m", __name__, str(os.getpid())]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=_ALLOCATOR | dict(os.environ)
            )
        assert process.stdin and process.stdout
        try:
            pickle.dump((target, arguments, doing, method, given), process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise StageError(f"{doing} failed: {_cause_of_death(process.wait())}") from None
        if isinstance(answer, TrtcmpError):
            raise answer
        return answer

    try:
        yield call
    finally:
        if process is not None:
            process.kill()
            with suppress(BrokenPipeError):
                process.__exit__(None, None, None)


@contextmanager
def in_process(target: Host, *arguments: Any) -> Iterator[Caller]:
    """As `child`, for arguments that cannot leave this process."""
    hosts: list[Any] = []
    yield lambda doing, method, *given: _perform(hosts, target, arguments, doing, method, given)


def _perform(hosts: list[Any], target: Host, arguments: Any, doing: str, method: str, given: Any) -> Any:
    try:
        if not hosts:
            hosts.append(target(*arguments))
        return getattr(hosts[0], method)(*given)
    except TrtcmpError:
        raise
    except Exception as error:
        if os.environ.get("TRTCMP_DEBUG"):
            traceback.print_exc()
        raise StageError(f"{doing} failed: {type(error).__name__}: {str(error)[:2000]}") from error


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        cause = "its process was killed, most likely for want of memory"
    elif status < 0:
        cause = f"its process crashed with {signal.Signals(-status).name}"
    else:
        cause = f"its process ended with status {status}"
    return f"{cause}. Finished stages are kept, so running the command again continues from here."


def _serve(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C, and ends this process
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            return
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print is progress
    hosts: list[Any] = []
    with suppress(EOFError):
        while True:
            request = pickle.load(sys.stdin.buffer)
            try:
                answer = _perform(hosts, *request)
            except TrtcmpError as error:
                answer = error
            sys.stdout.flush()
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    quiet_libraries()
    _serve(int(sys.argv[1]))
