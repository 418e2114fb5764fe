"""Running the product's commands, and timing them."""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float  # peak resident memory

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB"


def line(name: str, *words: object) -> list[str]:
    return [str(Path(sys.executable).parent / name), *map(str, words)]


def output(name: str, *words: object) -> str:
    return subprocess.run(line(name, *words), check=True, stdout=subprocess.PIPE, text=True).stdout


# A child inherits its parent's peak memory, so a small process stands in between.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def cost(command: list[str]) -> Cost:
    started = time.monotonic()
    kilobytes = int(subprocess.check_output([sys.executable, "-c", METER, *command]))
    return Cost(time.monotonic() - started, kilobytes / 1024)


def read_rounds(run: Path) -> list[dict[str, Any]]:
    return [json.loads(each) for each in (run / "rounds.jsonl").read_text().splitlines()]


@dataclass(frozen=True)
class Timed:
    seconds: float
    notes: list[dict[str, Any]]  # one a round, with its `time` since the start


def watched(command: list[str], notes: Path, enough: Callable[[Timed], bool] | None, **options: Any) -> Timed:
    """Runs a command that adds a line of JSON to `notes` in each round, to its end or until there is enough."""
    started, noted = time.monotonic(), []
    with subprocess.Popen(command, **options) as process:
        while True:
            ended, seconds = process.poll() is not None, time.monotonic() - started
            whole_lines = notes.read_text().split("\n")[:-1] if notes.exists() else []
            noted += [json.loads(each) | {"time": seconds} for each in whole_lines[len(noted) :]]
            if ended and process.returncode:
                raise subprocess.CalledProcessError(process.returncode, command)
            if ended or (enough and enough(Timed(seconds, noted))):
                process.kill()
                return Timed(seconds, noted)
            time.sleep(0.1)


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and the range of the repeats."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def threads_for(sites: int) -> dict[str, str]:
    """Sites that run at once share the cores."""
    return {"OMP_NUM_THREADS": str(max(1, CORES // sites))}


def deploy(
    root: Path, sites: Sequence[Path], *settings: str, client: Sequence[str] = (), states: Path | None = None
) -> list[dict[str, Any]]:
    """A run of real processes over TLS on loopback. Returns its rounds. `states` holds the state folders."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    output("flwr-server", "init", root / "fed", "--host", "localhost", "--port", port)
    commands = [line("flwr-server", "run", root / "fed", f"out={root / 'run'}", *settings)]
    for site in sites:
        kit = root / f"{site.name}.kit"
        output("flwr-server", "invite", root / "fed", site.name, "--out", kit)
        words = ["run", site, "--kit", kit, "--once", "--state", (states or root) / site.name]
        commands.append([*(client or line("flwr-client")), *map(str, words)])
    threads = threads_for(len(sites))
    with (root / "log").open("w") as log:
        processes = [subprocess.Popen(each, stdout=log, stderr=log, env=os.environ | threads) for each in commands]
    try:
        if any(process.wait() for process in processes):
            raise RuntimeError((root / "log").read_text())
    finally:
        for process in processes:
            process.kill()
    return read_rounds(root / "run")
