"""Simulated hospitals: finding their folders, checking them, and building each one's ClientApp."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from flwr.clientapp import ClientApp

from client.app import make_client_app
from client.data.film_set import SiteFilms, pool
from client.data.site import Site
from client.data.site_file import Policy, read_site_file
from client.device import choose_device
from client.hospital import Hospital
from client.privacy.ledger import Ledger
from client.state import State
from common.config import ModelSpec, Simulation
from common.errors import InputError, Problems
from common.labels import SPLITS, find_label


@dataclass(frozen=True)
class SimulatedSite:
    name: str
    folders: tuple[Path, ...]  # more than one: their films pooled
    evaluate_only: bool = False

    def read_films(self, settings: Simulation, spec: ModelSpec) -> SiteFilms:
        parts = []
        for folder in self.folders:
            site = Site(folder, State(settings.state), spec.classes, spec.preprocessing)
            site.require_usable(leave_out_bad_rows=settings.leave_out_bad_rows)
            parts.append(site.by_split(test_only=self.evaluate_only))
        splits = {split: pool([part.splits[split] for part in parts]) for split in SPLITS}
        left_out, knows_patients = sum(part.left_out for part in parts), all(part.knows_patients for part in parts)
        return SiteFilms(splits, left_out, self.evaluate_only, knows_patients, "".join(part.division for part in parts))

    def run_folder(self, settings: Simulation, run: str) -> Path:
        return State(settings.state).run_folder(self.folders[0], run)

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
    has_labels = any(child.is_file() and child.stem.lower() in ("labels", "site") for child in children)
    if has_labels or (
        folders and all(f.name.lower() in (*SPLITS, "non") or find_label(f.name, classes) is not None for f in folders)
    ):
        return [parent]
    if not folders:
        raise InputError(f"{parent}: holds no site. Put each site's films and labels in a folder of its own.")
    return folders


def find_sites(settings: Simulation, problems: Problems) -> list[SimulatedSite]:
    """Reads every film, so that all that is wrong is in `problems` before training starts."""
    sites: dict[str, SimulatedSite] = {}
    for setting, parent in (("data", settings.data), ("external", settings.external)):
        with problems:
            for folder in _site_folders(setting, Path(parent), settings.classes) if parent else []:
                with problems:
                    if folder.name in sites:
                        raise InputError(f"{folder}: has the name of a training site. Rename one of the two.")
                    site = sites[folder.name] = SimulatedSite(folder.name, (folder,), setting == "external")
                    if not site.read_films(settings, settings.spec).knows_patients and settings.privacy.on:
                        raise InputError(
                            f"{folder}: privacy=dp protects patients, and some films have no patient id. Add a "
                            "patient_id column, or `one_film_per_patient: true` to site.yaml."
                        )
    return list(sites.values())
