"""Calling functions in a child process, so that their memory is given back and their crash is survived."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import ParamSpec, Self, TypeVar, cast

from trtcmp._util.console import quiet_libraries
from trtcmp._util.errors import StageError, TrtcmpError
from trtcmp._util.process import tune_process

P = ParamSpec("P")
T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
# By default glibc keeps blocks of up to 32 MiB on its heap, where a model's freed weights stay resident.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


def in_worker(create: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Return a placeholder for `create(*args)`, whose attributes can be passed to `Worker.call`.

    The worker creates the object when it is first used, and keeps it for later calls. This is how a worker
    holds a model, and how it imports a heavy module that the calling process never has to.
    """
    return cast(T, _Placeholder(uuid.uuid4(), partial(create, *args, **kwargs)))


@dataclass(frozen=True)
class _Placeholder:
    """Stands for an object that a worker holds, or for one of that object's attributes."""

    _id: uuid.UUID
    _create: Callable[[], object]
    _attribute: str = ""

    def __getattr__(self, name: str) -> "_Placeholder":
        if name.startswith("_"):  # pickle asks for its own methods
            raise AttributeError(name)
        return replace(self, _attribute=name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        """Call the attribute, creating the object first if need be. Only a worker calls this."""
        held = _held.get()
        if self._id not in held:
            held[self._id] = self._create()
        return getattr(held[self._id], self._attribute)(*args, **kwargs)


_held: ContextVar[dict[uuid.UUID, object]] = ContextVar("held")  # the objects of the worker that is running


class Worker:
    """A child process that starts with the first call, and again after `close` or a crash.

    With `in_process`, calls run in this process instead. That is for arguments that cannot be pickled, such
    as a pipeline that the user has loaded.
    """

    def __init__(self, *, in_process: bool = False) -> None:
        self._run = self._run_here if in_process else self._run_in_child
        self._process: subprocess.Popen[bytes] | None = None
        self._objects: dict[uuid.UUID, object] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def call(self, title: str, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Return `function(*args)`. Any unexpected failure becomes a StageError that starts with `title`."""
        return self._run(title, partial(function, *args, **kwargs))

    def close(self) -> None:
        """Free everything that the worker holds."""
        self._objects.clear()
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with suppress(BrokenPipeError):
                process.__exit__(None, None, None)

    def _run_here(self, title: str, task: Callable[[], T]) -> T:
        token = _held.set(self._objects)
        try:
            return task()
        except TrtcmpError:
            raise
        except Exception as error:
            if os.environ.get("TRTCMP_DEBUG"):
                traceback.print_exc()
            raise StageError(f"{title} failed: {type(error).__name__}: {str(error)[:2000]}") from error
        finally:
            _held.reset(token)

    def _run_in_child(self, title: str, task: Callable[[], T]) -> T:
        # Pickled apart, so that a task or a result that cannot be pickled leaves nothing half sent.
        request = self._run_here(title, partial(pickle.dumps, task))
        if self._process is None:
            # -P keeps a stray onnx.py in the user's folder from being imported.
            command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({os.getpid()})"]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=_ALLOCATOR | dict(os.environ)
            )
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump((title, request), process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self._process = None
            process.communicate()  # closes its stdin, which ends it if it is still alive
            raise StageError(f"{title} failed: {_cause_of_death(process.returncode)}") from None
        except BaseException:
            self.close()  # or the next call would receive this one's answer
            raise
        if isinstance(answer, TrtcmpError):
            raise answer
        return pickle.loads(answer)


def _cause_of_death(status: int) -> str:
    if sys.platform != "win32" and status == -signal.SIGKILL:
        cause = "its process was killed, most likely for want of memory"
    elif status < 0:
        cause = f"its process crashed with {signal.Signals(-status).name}"
    else:
        cause = f"its process ended with status {status}"
    return f"{cause}. Finished stages are kept, so running the command again continues from here."


def serve(parent_pid: int) -> None:
    """Run as the child process: answer each pickled call on stdin with its pickled result on stdout."""
    tune_process()
    quiet_libraries()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent receives Ctrl-C, and ends this process
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent_pid:
            return
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a library that asks a question must not wait for a reply
    os.dup2(2, 1)  # whatever libraries print goes to stderr, and not among the answers
    worker = Worker(in_process=True)
    with suppress(EOFError):
        while True:
            title, request = pickle.load(requests)
            answer: bytes | TrtcmpError
            try:
                answer = worker.call(title, _answer, request)
            except TrtcmpError as error:
                answer = error
            sys.stdout.flush()
            pickle.dump(answer, answers)
            answers.flush()


def _answer(request: bytes) -> bytes:
    """Run a pickled task and pickle its result. Unpickling imports modules, so it can fail as a task can."""
    return pickle.dumps(pickle.loads(request)())
