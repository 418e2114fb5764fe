"""Starting the commands as processes of their own, without paying for PyTorch's import each time."""

import contextlib
import importlib
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
from pathlib import Path

_MODULES = {"flwr-client": "cxrfed.client.cli", "flwr-server": "cxrfed.server.cli", "flwr-sim": "cxrfed.simulation.cli"}
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preloaded"])


def program(name):
    return str(Path(sys.executable).parent / name)


def run_here(name, words):
    """What the entry point does, in this process. Returns the exit status."""
    try:
        importlib.import_module(_MODULES[name]).app(args=[str(word) for word in words], prog_name=name)
    except SystemExit as end:
        return end.code or 0
    return 0


def _child(name, words, log, environment, prepare):
    os.environ.clear()
    os.environ.update(environment)
    file = os.open(log or os.devnull, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if prepare:
        prepare()
    sys.exit(run_here(name, words))


class Forked:
    """A command in a process forked from a preloaded one, with the methods of `subprocess.Popen`.

    Its output is appended to `log`. `prepare` is a function of a `tests` module (or a partial of one) that the new
    process calls first, to plant a fault or shorten a wait.
    """

    def __init__(self, name, *words, log=None, prepare=None):
        with contextlib.chdir(Path(__file__).parents[1]):  # the one place where it looks for `tests`
            multiprocessing.forkserver.ensure_running()
        self._process = _FORKS.Process(target=_child, args=(name, words, log, dict(os.environ), prepare))
        self._process.start()
        self.args = [name, *words]
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self.wait()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def die_while_writing(name, skip=0):
    """For `prepare`: kill -9 with half of the file `name` on disk, after `skip` whole writes of it."""
    sync = os.fsync

    def sync_or_die(descriptor):
        nonlocal skip
        if name in Path(os.readlink(f"/proc/self/fd/{descriptor}")).name:
            if not skip:
                os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)
            skip -= 1
        sync(descriptor)

    os.fsync = sync_or_die
