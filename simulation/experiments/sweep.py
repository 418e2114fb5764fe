"""Many runs from one command: finished ones are skipped, a stopped one resumes, and Ray runs several at once."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from cxrfed.client.device import release_freed_memory
from cxrfed.common.storage import read_record, write_record
from cxrfed.server.federation.contributors import NothingToLearn
from cxrfed.server.federation.replies import SiteFailed
from cxrfed.server.jobs.model_selection import within_sites
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.simulation.ray_session import ray_failures, share_of_cluster, started_ray
from cxrfed.simulation.run import SimulationEnv
from cxrfed.simulation.sites import SimulatedSite

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepRun:
    name: str
    folder: RunFolder
    sites: Sequence[SimulatedSite]
    tested: bool = True  # if not, it stops after the rounds and no test film is scored
    is_optional: bool = False  # it is passed over if its sites can learn nothing
    is_trial: bool = False  # only its validation score is wanted, and diverging is a result
    may_diverge: bool = False  # as one of several seeds, which the others go on without

    @property
    def done(self) -> bool:
        return self.folder.finished or (not self.tested and (self.folder.path / "validated.json").exists())

    @property
    def score(self) -> float | None:
        """Of an untested run: its kept round's validation AU-PRC. 0 if it diverged."""
        return read_record(self.folder.path / "validated.json", dict, "Delete its folder.")["auprc"]


def _run(env: SimulationEnv, run: SweepRun) -> bool:
    """Whether it diverged."""
    # The last run's pixels and CUDA graphs may be of no use to this one.
    release_freed_memory()
    diverged = False
    try:
        env.train(run.folder, run.sites, tested=run.tested)
    except NothingToLearn:
        if not run.is_optional:
            raise
        log.info(f"{run.name} is left out: its sites each have too few patients, or only one class.")
        return False
    except SiteFailed as failure:
        if not (diverged := failure.diverged and (run.is_trial or run.may_diverge)):
            raise
        log.info(f"{run.name} diverged.")
    if not run.tested:
        write_record(run.folder.path / "validated.json", {"auprc": 0.0 if diverged else _validation_score(run.folder)})
    if run.is_trial:
        run.folder.drop_checkpoint()
    return diverged


def _validation_score(folder: RunFolder) -> float | None:
    history = folder.load_checkpoint().history
    kept = history.kept_round
    return history.rounds[kept - 1]["val_auprc"] if kept else within_sites(history.start, "auprc")


class Sweeper:
    def __init__(self, env: SimulationEnv, ray: Any = None) -> None:
        self._ray, self.threads = ray, env.settings.threads or (1 if ray else torch.get_num_threads())
        # A sweep spreads whole runs, so each run keeps its sites in one process.
        within = dataclasses.replace(env.settings, backend="local", ray_address=None, threads=self.threads)
        self.env = dataclasses.replace(env, settings=within)
        self.at_once, self._resources = share_of_cluster(ray, self.threads, env.settings.device) if ray else (1, {})

    def run(self, runs: Sequence[SweepRun]) -> set[str]:
        """Returns the names of those that diverged."""
        for run in runs:
            run.folder.check_available()
            if run.done:
                log.info(f"{run.name}: done")
        if waiting := [run for run in runs if not run.done]:
            log.info(f"Runs to start now: {len(waiting)}.")
        diverged = set()
        for number, (run, has_diverged) in enumerate(self._finished(waiting), 1):
            log.info(f"Finished {run.name}: {len(waiting) - number} to go.")
            if has_diverged:
                diverged.add(run.name)
        return diverged

    def _finished(self, runs: list[SweepRun]) -> Iterator[tuple[SweepRun, bool]]:
        if not self._ray:
            for run in runs:
                log.info(f"Starting {run.name}.")
                yield run, _run(self.env, run)
            return
        task = self._ray.remote(_run).options(**self._resources, max_retries=0)
        running = {task.remote(self.env, run): run for run in runs}
        while running:
            (ready,), _ = self._ray.wait(list(running))
            with ray_failures(self._ray):
                diverged = self._ray.get(ready)
            yield running.pop(ready), diverged


@contextmanager
def open_sweep(env: SimulationEnv) -> Iterator[Sweeper]:
    if env.settings.backend == "local":
        yield Sweeper(env)
    else:
        with started_ray(env.settings.ray_address) as ray:
            yield Sweeper(env, ray)
