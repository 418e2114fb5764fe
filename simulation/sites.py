"""Simulated hospitals: finding their folders, checking them, and building each one's ClientApp."""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from flwr.clientapp import ClientApp

from client.app import make_client_app
from client.data.film_set import SiteFilms, pool
from client.data.findings import Film
from client.data.sheets import COVIDX_LIST
from client.data.site import Site
from client.data.site_file import Policy, read_site_file
from client.device import choose_device
from client.hospital import Hospital
from client.privacy.ledger import Ledger
from client.state import State, clear_working_files, mark_trained
from common.config import ModelSpec, Simulation
from common.errors import InputError, Problems
from common.labels import SPLITS, find_label
from simulation.covidx import require_sources
from simulation.partition import deal


def _open(folder: Path, settings: Simulation, spec: ModelSpec, group_column: str | None = None) -> Site:
    site = Site(folder, State(settings.state), spec.classes, spec.preprocessing, group_column)
    site.require_usable(leave_out_bad_rows=settings.leave_out_bad_rows)
    return site


class _Shelf(dict[ModelSpec, SiteFilms]):
    """Films once read. Sites dealt from one data set share one. It reaches other processes empty."""

    def __reduce__(self) -> tuple:
        return _Shelf, ()


@dataclass(frozen=True)
class SimulatedSite:
    name: str
    folders: tuple[Path, ...]  # more than one: their films pooled
    evaluate_only: bool = False
    share: dict[str, np.ndarray] | None = field(default=None, compare=False)  # by split: places in the pooled films
    shelf: _Shelf = field(default_factory=_Shelf, compare=False)

    def _pooled(self, settings: Simulation, spec: ModelSpec) -> SiteFilms:
        parts = [_open(folder, settings, spec).by_split(test_only=self.evaluate_only) for folder in self.folders]
        splits = {split: pool([part.splits[split] for part in parts]) for split in SPLITS}
        left_out, knows_patients = sum(part.left_out for part in parts), all(part.knows_patients for part in parts)
        return SiteFilms(splits, left_out, self.evaluate_only, knows_patients, "".join(part.division for part in parts))

    def read_films(self, settings: Simulation, spec: ModelSpec) -> SiteFilms:
        if spec not in self.shelf:
            self.shelf[spec] = self._pooled(settings, spec)
        whole = self.shelf[spec]
        if not self.share:
            return whole
        splits = {split: films[self.share[split]] for split, films in whole.splits.items()}
        return dataclasses.replace(whole, splits=splits, left_out=0)

    def run_folder(self, settings: Simulation, run: str) -> Path:
        folder = State(settings.state).run_folder(self.folders[0], run)
        return folder / hashlib.sha256(self.name.encode()).hexdigest()[:16] if self.share else folder

    def close_run(self, settings: Simulation, run: str) -> None:
        clear_working_files(self.run_folder(settings, run))
        for folder in () if self.evaluate_only else self.folders:
            mark_trained(State(settings.state).run_folder(folder, run))

    def client_app(self, settings: Simulation) -> ClientApp:
        policy = read_site_file(self.folders[0]).policy if len(self.folders) == 1 else Policy()

        def throwaway_ledger(run: str) -> Ledger:
            """One for each run, so a simulation spends nothing of a hospital's real account."""
            ledger = Ledger(
                self.run_folder(settings, run) / "simulated-ledger.json", policy.epsilon_limit, policy.delta
            )
            ledger.create()
            return ledger

        hospital = Hospital(
            self.name,
            partial(self.read_films, settings),
            partial(self.run_folder, settings),
            throwaway_ledger,
            dataclasses.replace(policy, min_patients=policy.min_patients or 1),
            choose_device(settings.device),
        )
        return make_client_app(hospital)


def _site_folders(setting: str, parent: Path, classes: tuple[str, ...]) -> list[Path]:
    if not parent.is_dir():
        raise InputError(f"{parent}: {setting}= names no folder. Give a folder that holds one folder a site.")
    children = sorted(child for child in parent.iterdir() if not child.name.startswith((".", "__MACOSX")))
    folders = [child for child in children if child.is_dir()]
    files = [child for child in children if child.is_file()]
    has_labels = any(file.stem.lower() in ("labels", "site") or COVIDX_LIST.fullmatch(file.name) for file in files)
    if has_labels or (
        folders and all(f.name.lower() in (*SPLITS, "non") or find_label(f.name, classes) is not None for f in folders)
    ):
        return [parent]
    if not folders:
        raise InputError(f"{parent}: holds no site. Put each site's films and labels in a folder of its own.")
    return folders


def pooled(sites: Sequence[SimulatedSite]) -> SimulatedSite:
    return SimulatedSite("pooled", tuple(dict.fromkeys(folder for site in sites for folder in site.folders)))


def _partitioned(sites: list[SimulatedSite], settings: Simulation) -> list[SimulatedSite]:
    if settings.partition.by == "folder":
        return sites
    whole = pooled(sites)
    if settings.partition.by == "pooled":
        return [whole]
    patients: dict[tuple[Path, bytes], list[Film]] = defaultdict(list)
    owners: dict[str, list[tuple[Path, bytes]]] = {split: [] for split in SPLITS}
    for folder in whole.folders:
        for film in _open(folder, settings, settings.spec, settings.partition.column).films():
            patients[folder, film.person].append(film)
            owners[film.split].append((folder, film.person))
    place, shelf = dict(zip(patients, deal(list(patients.values()), settings.partition))), _Shelf()
    names = {split: np.array([place[owner] for owner in each], str) for split, each in owners.items()}
    return [
        SimulatedSite(
            name,
            whole.folders,
            share={split: np.flatnonzero(names[split] == name) for split in SPLITS},
            shelf=shelf,
        )
        for name in sorted(set(place.values()))
    ]


def find_sites(settings: Simulation, problems: Problems) -> list[SimulatedSite]:
    """Reads every film, so that all that is wrong is in `problems` before training starts."""
    sites: dict[str, SimulatedSite] = {}
    for setting, parent in (("data", settings.data), ("external", settings.external)):
        with problems:
            for folder in _site_folders(setting, Path(parent), settings.classes) if parent else []:
                with problems:
                    if folder.name in sites:
                        raise InputError(f"{folder}: has the name of a training site. Rename one of the two.")
                    if not settings.leave_out_bad_rows:
                        require_sources(folder)
                    site = sites[folder.name] = SimulatedSite(folder.name, (folder,), setting == "external")
                    if not site.read_films(settings, settings.spec).knows_patients and settings.privacy.on:
                        raise InputError(
                            f"{folder}: privacy=dp protects patients, and some films have no patient id. Add a "
                            "patient_id column, or `one_film_per_patient: true` to site.yaml."
                        )
    problems.raise_any()
    external = [site for site in sites.values() if site.evaluate_only]
    training = _partitioned([site for site in sites.values() if not site.evaluate_only], settings)
    if clash := {site.name for site in training} & {site.name for site in external}:
        raise InputError(f"{settings.external}: {clash.pop()} has the name of a training site. Rename its folder.")
    return training + external
