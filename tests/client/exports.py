"""Small hospital exports for tests, and what reading them gives."""

from collections import Counter

from cxrfed.client.hospital import Hospital
from cxrfed.client.site.check import check_site
from cxrfed.client.site.site import open_site
from cxrfed.client.state import StateFolder
from cxrfed.common.config.settings import Preprocessing
from cxrfed.common.task.catalogue import default_task
from tests.dicoms import write_dicom
from tests.support import film, save_film


def write(folder, sheet=None, settings=None):
    if sheet is not None:
        (folder / "labels.csv").write_text(sheet)
    if settings is not None:
        (folder / "site.yaml").write_text(settings)
    return folder


def state_of(folder):
    return StateFolder(folder.parent / "state")


def hospital_of(folder, **how):
    return Hospital(state_of(folder), folder, **how)


def read(folder, sheet=None, settings=None, side=32, task=None):
    return open_site(hospital_of(write(folder, sheet, settings)), task or default_task(), Preprocessing(side))


def check(folder, sheet=None, settings=None, task=None):
    return check_site(write(folder, sheet, settings), state_of(folder), task or default_task(), None)


def pictures(folder, *names, first=0):
    for seed, name in enumerate(names, first):
        save_film(folder / name, seed)


def dicoms(folder, *headers, first=0):
    """0.dcm, 1.dcm and so on."""
    for seed, tags in enumerate(headers, first):
        write_dicom(folder / f"{seed}.dcm", film(seed), **tags)


def labels(site):
    """In a task of one topic."""
    return {each.entry.name: each.labels[0] for each in site.films()}


def splits(site):
    return {each.entry.name: each.split for each in site.films()}


def problems(site):
    return {problem.file: problem.why for problem in site.inventory.problems}


def causes(site):
    return {problem.file: problem.cause for problem in site.inventory.problems}


def skipped(site):
    return Counter(finding.why for finding in site.inventory.skipped)
