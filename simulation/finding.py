"""From `data=` and `external=` to checked sites."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.labels.inventory import Film
from cxrfed.client.labels.packed import is_table, plain_name
from cxrfed.client.labels.sheets import is_covidx_list, why_no_labels
from cxrfed.client.labels.vocabulary import Vocabulary
from cxrfed.common.config.settings import Simulation
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.fields import SPLITS
from cxrfed.common.task.task import Task
from cxrfed.simulation.covidx import require_sources
from cxrfed.simulation.overlap import require_distinct_pictures
from cxrfed.simulation.partition import deal
from cxrfed.simulation.sites import DatasetCache, SimulatedSite, pooled, read_site


def _children(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if not child.name.startswith((".", "__MACOSX", "lost+found")))


def _names_itself_a_site(folder: Path) -> bool:
    files = [child for child in _children(folder) if child.is_file()]
    return any(plain_name(file).stem.lower() in ("labels", "site") or is_covidx_list(file) for file in files)


def _holds_sheet(folder: Path, vocabulary: Vocabulary) -> bool:
    return any(is_table(file) and not why_no_labels(file, vocabulary) for file in _children(folder))


def _site_folders(setting: str, parent: Path, task: Task) -> list[Path]:
    if not parent.is_dir():
        raise InputError(f"{parent}: is not a folder. Give {setting}= a folder that holds a folder for each site.")
    folders = [child for child in _children(parent) if child.is_dir()]
    vocabulary = Vocabulary(SiteFile(), task)
    named_by_class = (
        vocabulary.split(f.name) or vocabulary.knows(vocabulary.folder_meaning([f.name])[0]) for f in folders
    )
    if _names_itself_a_site(parent) or (folders and all(named_by_class)):
        return [parent]
    are_sites = (_names_itself_a_site(folder) or _holds_sheet(folder, vocabulary) for folder in folders)
    if _holds_sheet(parent, vocabulary) and not any(are_sites):
        return [parent]
    if not folders:
        raise InputError(f"{parent}: holds no site. Put each site's films and labels in a folder of its own.")
    return folders


def _partitioned(sites: list[SimulatedSite], settings: Simulation) -> list[SimulatedSite]:
    if settings.partition.by == "folder":
        return sites
    whole = pooled(sites)
    if settings.partition.by == "pooled":
        return [whole]
    patients: dict[tuple[Path, bytes], list[Film]] = defaultdict(list)
    owners: dict[str, list[tuple[Path, bytes]]] = {split: [] for split in SPLITS}
    for folder in whole.folders:
        for film in read_site(folder, settings, settings.spec, settings.partition.column).films():
            patients[folder, film.person].append(film)
            owners[film.split].append((folder, film.person))
    place, datasets = (
        dict(zip(patients, deal(list(patients.values()), settings.partition, settings.task))),
        DatasetCache(),
    )
    names = {split: np.array([place[owner] for owner in each], str) for split, each in owners.items()}
    return [
        SimulatedSite(
            name,
            whole.folders,
            share={split: np.flatnonzero(names[split] == name) for split in SPLITS},
            datasets=datasets,
        )
        for name in sorted(set(place.values()))
    ]


def find_sites(settings: Simulation, problems: Problems) -> list[SimulatedSite]:
    """Reads every film, so that all that is wrong is in `problems` before training starts."""
    sites: dict[str, SimulatedSite] = {}
    opened = []
    for setting, parent in (("data", settings.data), ("external", settings.external)):
        with problems:
            for folder in _site_folders(setting, Path(parent), settings.task) if parent else []:
                with problems:
                    if folder.name in sites:
                        raise InputError(f"{folder}: has the name of a training site. Rename one of the two.")
                    if not settings.leave_out_bad_rows:
                        require_sources(folder, settings.task)
                    sites[folder.name] = SimulatedSite(folder.name, (folder,), setting == "external")
                    opened.append(read_site(folder, settings, settings.spec))
                    if settings.privacy.on and not opened[-1].knows_patients:
                        raise InputError(
                            f"{folder}: privacy=dp protects patients, and some films have no patient id. Add a "
                            "patient_id column, or `one_film_per_patient: true` to site.yaml."
                        )
    with problems:
        require_distinct_pictures(opened)
    problems.raise_any()
    external = [site for site in sites.values() if site.evaluate_only]
    training = _partitioned([site for site in sites.values() if not site.evaluate_only], settings)
    if clash := {site.name for site in training} & {site.name for site in external}:
        raise InputError(f"{settings.external}: {clash.pop()} has the name of a training site. Rename its folder.")
    return training + external
