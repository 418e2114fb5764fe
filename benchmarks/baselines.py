"""Running the code in `stock/` on stock Flower, on NVFlare, and by itself."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import STDOUT

from huggingface_hub import constants, hf_hub_download

from benchmarks.processes import CORES, Timed, threads_for, watched

STOCK = Path(__file__).parent / "stock"
NVFLARE = Path(__file__).parents[1] / ".venv-nvflare/bin/python"
# Stock Flower listens on every address with no password, so it gets a network that holds only loopback.
# Its daemons detach themselves, and end with the namespace's first process.
_SEALED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-ec"]


@dataclass(frozen=True)
class Work:
    sites: Sequence[Path]
    rounds: int
    side: int = 224
    batch_size: int = 32
    seed: int = 0  # cxrfed's. The baseline sets none.

    @property
    def settings(self) -> list[str]:
        """The same work, as cxrfed is told it."""
        batches = [f"recipe.batch_size={self.batch_size}", "recipe.min_steps=1"]
        return [f"rounds={self.rounds}", f"model.side={self.side}", f"seed={self.seed}", *batches]


def _timed(
    script: str, work: Work, home: Path, enough: Callable[[Timed], bool] | None = None, **variables: str
) -> Timed:
    """The script finds the job's file in $JOB."""
    hf_hub_download("timm/efficientnet_b0.ra_in1k", "model.safetensors")
    home.mkdir(parents=True, exist_ok=True)
    job, notes, log = home / "job.json", home / "notes.jsonl", home / "log"
    sizes = {"rounds": work.rounds, "side": work.side, "batch_size": work.batch_size}
    job.write_text(json.dumps(sizes | {"sites": [str(site.resolve()) for site in work.sites], "log": str(notes)}))
    # Without this file, Ray asks cloud metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables |= {
        "JOB": str(job),
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(STOCK),
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "HF_HUB_OFFLINE": "1",
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [*_SEALED, f"ip link set lo up\n{script}"]
    with log.open("w") as output:
        timed = watched(command, notes, enough, env=os.environ | variables, cwd=home, stdout=output, stderr=STDOUT)
    rounds = len(timed.notes) if enough and enough(timed) else work.rounds
    if sum(each["sites"] for each in timed.notes) != rounds * len(work.sites):
        raise RuntimeError(f"The baseline did not train every site in every round:\n{log.read_text()[-6000:]}")
    return timed


def _flwr_run(connection: str) -> str:
    return f"""flwr run {shlex.quote(str(STOCK))} {connection} --stream --run-config "job='$JOB'" """


def flower_simulated(work: Work, home: Path, enough: Callable[[Timed], bool] | None = None) -> Timed:
    # Flower gives a site two cores unless told otherwise, and Ray does not see `taskset`.
    sizes = f"num-supernodes={len(work.sites)} init-args-num-cpus={CORES} client-resources-num-cpus={min(2, CORES)}"
    return _timed(f"{_flwr_run('local')} --federation-config '{sizes}'", work, home, enough)


def flower_deployed(work: Work, home: Path) -> Timed:
    """Without TLS, which spares it a little work."""
    (home / ".flwr").mkdir(parents=True)
    (home / ".flwr/config.toml").write_text('[superlink.here]\naddress = "127.0.0.1:8000"\ninsecure = true\n')
    script = f"""
        flower-superlink --insecure &
        until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.1; done
        for site in {{0..{len(work.sites) - 1}}}; do
            flower-supernode --insecure --port $((9100 + site)) --node-config partition-id=$site &
        done
        {_flwr_run("here")}"""
    return _timed(script, work, home, **threads_for(len(work.sites)))


def nvflare_simulated(work: Work, home: Path) -> Timed:
    script = f'{shlex.quote(str(NVFLARE))} -m quickstart.nvflare_app job "$JOB"'
    return _timed(script, work, home, **threads_for(len(work.sites)))


def plain_loop(work: Work, home: Path) -> Timed:
    return _timed('python -m quickstart.plain_loop "$JOB"', work, home)
