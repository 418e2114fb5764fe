"""Many runs from one command: finished ones are skipped, a stopped one resumes, and Ray runs several at once."""

import dataclasses
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from cxrfed.client.device import choose_device, release_freed_memory
from cxrfed.client.training import accelerate
from cxrfed.client.training.loop import freeze
from cxrfed.client.training.selection import divided
from cxrfed.common.config.settings import ModelSpec
from cxrfed.common.models.network import Stage
from cxrfed.common.protocol.sums import drawn
from cxrfed.common.storage import read_record, write_record
from cxrfed.common.terminal import duration
from cxrfed.server.federation.contributors import NothingToLearn
from cxrfed.server.federation.replies import SiteFailed
from cxrfed.server.jobs.model_selection import within_sites
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.strategies.balancing import resample_ratios_for
from cxrfed.simulation.ray_session import ray_failures, share_of_cluster, started_ray
from cxrfed.simulation.run import SimulationEnv
from cxrfed.simulation.sites import SimulatedSite

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    name: str
    folder: RunFolder
    sites: Sequence[SimulatedSite]
    tested: bool = True  # if not, it stops after the rounds and no test film is scored
    is_optional: bool = False  # it is passed over if its sites can learn nothing
    is_trial: bool = False  # only its validation score is wanted, and diverging is a result

    @property
    def done(self) -> bool:
        return self.folder.finished or (not self.tested and (self.folder.path / "validated.json").exists())

    @property
    def score(self) -> float | None:
        """Of an untested job: its kept round's validation AU-PRC. 0 if it diverged."""
        return read_record(self.folder.path / "validated.json", dict, "Delete its folder.")["auprc"]


def _run(env: SimulationEnv, job: Job) -> None:
    # The last job's pixels and CUDA graphs may be of no use to this one.
    release_freed_memory()
    try:
        env.train(job.folder, job.sites, tested=job.tested)
        if job.tested:
            return
        history = job.folder.load_checkpoint().history
        score = (
            history.rounds[history.best_round - 1]["val_auprc"]
            if history.best_round
            else within_sites(history.start, "auprc")
        )
    except NothingToLearn:
        if not job.is_optional:
            raise
        log.info(f"{job.name} is left out: its sites each have too few patients, or only one class.")
        return
    except SiteFailed as failure:
        if not (job.is_trial and failure.diverged):
            raise
        log.info(f"{job.name} diverged, and scores 0.")
        score = 0.0
    write_record(job.folder.path / "validated.json", {"auprc": score})
    if job.is_trial:
        job.folder.drop_checkpoint()


@cache
def _seconds_a_film(spec: ModelSpec, frozen_stages: int, precision: str, device: str) -> float:
    """Of training, timed on this machine."""
    side, place = spec.preprocessing.side, choose_device(device)
    stage = Stage(spec, 2, (0, 0)).to(place).to(memory_format=torch.channels_last).train()
    freeze(stage, frozen_stages)
    films = torch.zeros(4 if place.type == "cpu" else 10, 1, side, side, device=place)
    halved = accelerate.uses_bfloat16(precision, stage)
    with accelerate.for_training(stage):
        for _ in range(2):
            started = time.monotonic()
            with torch.autocast(place.type, torch.bfloat16) if halved else nullcontext():
                loss = stage(films).sum()
            loss.backward()
            loss.item()
    return (time.monotonic() - started) / len(films) * (1 if spec.hierarchy == "flat" else 1.6)


class Sweeper:
    def __init__(self, env: SimulationEnv, ray: Any = None) -> None:
        self._ray, self.threads = ray, env.settings.threads or (1 if ray else torch.get_num_threads())
        # A sweep spreads whole runs, so each run keeps its sites in one process.
        within = dataclasses.replace(env.settings, backend="local", ray_address=None, threads=self.threads)
        self.env = dataclasses.replace(env, settings=within)
        self.at_once, self._resources = share_of_cluster(ray, self.threads, env.settings.device) if ray else (1, {})
        self._held: dict[tuple, np.ndarray] = {}
        self._foreseen = self._taken = 0.0

    def work(self, job: Job) -> float:
        """In seconds, by a short timing. `run` corrects that by how long jobs really take."""
        settings = job.folder.settings
        recipe, task = settings.recipe, settings.task
        keys = [(site, recipe.validate, recipe.folds) for site in job.sites]
        for key, site in zip(keys, job.sites):
            if key not in self._held:
                training = divided(site.read_films(self.env.settings, settings.spec), recipe).splits["train"]
                self._held[key] = task.count(training.labels)
        held = np.sum([self._held[key] for key in keys], axis=0)
        films = task.total(drawn(held, resample_ratios_for(held, task, recipe))) * settings.rounds * recipe.epochs
        return films * _seconds_a_film(settings.spec, recipe.frozen_stages, recipe.precision, self.env.settings.device)

    def _time_left(self, work: float) -> str:
        return duration(work * (self._taken / self._foreseen if self._foreseen else 1 / self.at_once))

    def run(self, jobs: Sequence[Job], later: float = 0.0) -> None:
        """`later` is the work that the command still has to do after these jobs."""
        for job in jobs:
            job.folder.check_available()
            if job.done:
                log.info(f"{job.name}: done")
        waiting = {job.name: (job, self.work(job)) for job in jobs if not job.done}
        if waiting:
            left = later + sum(work for _, work in waiting.values())
            log.info(f"Runs to start now: {len(waiting)}. In all, about {self._time_left(left)} to go.")
        last = time.monotonic()
        for job in self._finished([job for job, _ in waiting.values()]):
            work = waiting.pop(job.name)[1]
            self._foreseen, self._taken, last = (
                self._foreseen + work,
                self._taken + time.monotonic() - last,
                time.monotonic(),
            )
            left -= work
            log.info(f"Finished {job.name}." + (f" About {self._time_left(left)} to go." if waiting or later else ""))

    def _finished(self, jobs: list[Job]) -> Iterator[Job]:
        if not self._ray:
            for job in jobs:
                log.info(f"Starting {job.name}.")
                _run(self.env, job)
                yield job
            return
        task = self._ray.remote(_run).options(**self._resources, max_retries=0)
        running = {task.remote(self.env, job): job for job in jobs}
        while running:
            (ready,), _ = self._ray.wait(list(running))
            with ray_failures(self._ray):
                self._ray.get(ready)
            yield running.pop(ready)


@contextmanager
def open_sweep(env: SimulationEnv) -> Iterator[Sweeper]:
    if env.settings.backend == "local":
        yield Sweeper(env)
    else:
        with started_ray(env.settings.ray_address) as ray:
            yield Sweeper(env, ray)
