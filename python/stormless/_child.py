"""The proxy processes that this process has started."""

import atexit
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ._connection import Unreachable, connect
from ._errors import Error

# With more different settings than this, the oldest proxy is stopped. It starts again when needed.
MAX_CHILDREN = 16
# A socket's path may have about 100 bytes.
MAX_TEMPORARY_FOLDER = 64


class Command(NamedTuple):
    """How a proxy is started. Clients with the same command share one proxy, and so its budgets."""

    arguments: tuple[str, ...]
    environment: frozenset[tuple[str, str]]
    folder: str
    config_changed_at: int | None


def find_binary() -> str:
    if named := os.environ.get("STORMLESS_BINARY"):
        return named
    packages = Path(__file__).absolute().parent.parent
    # In turn: `pip install --target`, PREFIX/lib/pythonX.Y/site-packages, and any other layout.
    folders = [packages / "bin", packages.parent.parent.parent / "bin"]
    for folder in [*folders, Path(sysconfig.get_path("scripts"))]:
        if (folder / "stormless").is_file():
            return str(folder / "stormless")
    raise Error("the stormless binary is missing; reinstall the package, or set STORMLESS_BINARY")


class Child:
    """A proxy that is serving. It ends when its stdin closes, as it does when this process dies."""

    def __init__(self, command: Command) -> None:
        binary, base = find_binary(), tempfile.gettempdir()
        is_short = len(os.fsencode(base)) <= MAX_TEMPORARY_FOLDER
        self._folder = tempfile.mkdtemp(prefix="stormless-", dir=base if is_short else "/tmp")
        self.address = f"unix:{self._folder}/socket"
        try:
            self._process = subprocess.Popen(
                [binary, "proxy", f"--by-url={self.address}", "--child", *command.arguments],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL if sys.__stderr__ is None else 2,
                stderr=subprocess.PIPE,
                cwd=command.folder,
                env=dict(command.environment),
                # Ctrl-C must not stop the proxy while the program is still finishing its calls.
                start_new_session=True,
            )
        except BaseException:
            os.rmdir(self._folder)
            raise

    def wait_until_ready(self) -> None:
        assert self._process.stderr
        with self._process.stderr as pipe:
            lines = pipe.read().decode(errors="replace").splitlines()
        if "ready" not in lines:
            code = self._process.wait()
            raise Error("the proxy cannot start: " + ("\n".join(lines) or f"it exited with {code}"))
        for line in lines:
            if line != "ready" and sys.stderr:
                print(line, file=sys.stderr)

    def _close_pipes(self) -> None:
        for pipe in self._process.stdin, self._process.stderr:
            if pipe:
                pipe.close()

    def stop(self, patience: float = 0.1) -> None:
        """Lets it finish its calls and exit."""
        self._close_pipes()
        # This reaps one that ends at once. Python reaps any other when it next starts a process.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
            shutil.rmtree(self._folder, ignore_errors=True)

    def disown(self) -> None:
        """For a process that will never reap it. Python would warn that it is still running."""
        self._close_pipes()
        self._process.returncode = 0


# By process id. Each is made on first use, so that it is gevent's kind once that has patched a worker.
_locks: dict[int, threading.Lock] = {}
# A fork waits for this, or it would inherit pipes that only a new proxy may hold.
_spawning = threading.RLock()
_children: dict[Command, Child] = {}


def address_of(command: Command, unreachable: str | None) -> str:
    """Where the proxy for `command` listens. It is started unless one is running that is not at the
    `unreachable` address."""
    with _locks.setdefault(os.getpid(), threading.Lock()):
        known = _children.get(command)
        if known and (known.address != unreachable or not _is_gone(known.address)):
            return known.address
        if known or len(_children) >= MAX_CHILDREN:
            _children.pop(command if known else next(iter(_children))).stop()
        try:
            with _spawning:
                child = _children[command] = Child(command)
        except OSError as error:
            raise Error(f"the proxy cannot start: {error}") from error
        try:
            child.wait_until_ready()
        except BaseException:
            _children.pop(command).stop()
            raise
        return child.address


def _is_gone(address: str) -> bool:
    """Connecting can also fail for the caller's own reasons, such as a lack of file descriptors."""
    try:
        connect(address).close()
    except Unreachable as error:
        return isinstance(error.__cause__, FileNotFoundError | ConnectionRefusedError)
    return False


@atexit.register
def _stop_all() -> None:
    while _children:
        _, child = _children.popitem()
        child.stop(patience=0)
        child.disown()


def _forget_after_fork() -> None:
    """A forked process starts its own proxies, and must not keep its parent's alive."""
    global _spawning
    _spawning = threading.RLock()
    _locks.clear()
    for child in _children.values():
        child.disown()
    _children.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _spawning.acquire(),
        after_in_parent=lambda: _spawning.release(),
        after_in_child=_forget_after_fork,
    )
