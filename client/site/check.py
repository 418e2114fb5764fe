"""`flwr-client check`: what a site holds, told to the people who can mend it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from cxrfed.client.images.contact_sheet import write_contact_sheet
from cxrfed.client.labels.inventory import Film, Problem
from cxrfed.client.patients.history import name_key, patient_key
from cxrfed.client.site.previews import write_previews
from cxrfed.client.site.site import Site
from cxrfed.client.state import State
from cxrfed.common.config.fields import Classes
from cxrfed.common.errors import InputError
from cxrfed.common.labels import SPLITS, label_names
from cxrfed.common.storage import complaints

_MIN_FILMS = 5


def _predicts_label(films: list[Film], clue: Callable[[Film], Hashable]) -> float | None:
    """The balanced accuracy of the clue alone, judging each film by the others, if it is halfway to perfect."""
    totals = Counter(film.label for film in films)
    labels = [label for label, count in totals.items() if count >= _MIN_FILMS]
    groups: dict[Hashable, Counter[int]] = defaultdict(Counter)
    for film in films:
        groups[clue(film)][film.label] += 1
    if len(labels) < 2:
        return None
    score = 0.0
    for counts in groups.values():
        for truth in labels:
            shares = {
                label: (counts[label] - (label == truth)) / (totals[label] - (label == truth)) for label in labels
            }
            best = [label for label in labels if shares[label] == max(shares.values())]
            score += (truth in best) / len(best) * counts[truth] / totals[truth] / len(labels)
    return score if score >= (1 + 1 / len(labels)) / 2 else None


def _shortcut_warnings(films: list[Film]) -> list[str]:
    clues: list[tuple[str, Callable[[Film], Hashable]]] = [
        ("view", lambda film: film.view),
        ("image size", lambda film: film.entry.size),
        ("image size", lambda film: (film.entry.size[0] * film.entry.size[1]).bit_length()),
    ]
    scores = {name: score for name, clue in clues if (score := _predicts_label(films, clue))}
    return [
        f"The {name} alone predicts the label (balanced accuracy {score:.2f}), so a model may learn it instead of "
        "the disease. Add films in which the two do not go together."
        for name, score in scores.items()
    ]


def _warnings(site: Site) -> list[str]:
    warnings = _shortcut_warnings(site.inventory.films) + site.inventory.warnings
    if site.inventory.held_in_earlier_split:
        warnings.append(site.held_splits_notice)
    if not site.site_file.opt_out:
        warnings += [
            f"{file.name} is not in use. If it lists patients who opted out, put `opt_out: {file.name}` in site.yaml."
            for file in sorted(site.folder.iterdir())
            if re.search(r"opt(ed)?.?out", file.name, re.IGNORECASE)
        ]
    elif site.opt_out_list and not site.opted_out.patients:
        warnings.append(
            "No film here is of a patient on the opt-out list. Check that its ids are those of films or sheet."
        )
    return warnings


def _not_frontal(site: Site) -> dict[str, Any] | None:
    """Labelled films that were left out by their look."""
    target, doubted = site.state.contact_sheet(site.folder), site.inventory.doubted
    if not doubted:
        target.unlink(missing_ok=True)
        return None
    write_contact_sheet(site.root, [(name, f"{label}: {why}") for name, (label, why) in doubted.items()], target)
    return {"classes": dict(Counter(label for label, _ in doubted.values())), "contact_sheet": str(target)}


def _opt_out(site: Site) -> dict[str, Any] | None:
    if not site.site_file.opt_out:
        return None
    keys = {*map(patient_key, site.opt_out_list.ids | site.opted_out.ids), *map(name_key, site.opted_out.names)}
    runs: dict[str, dict[int, int]] = defaultdict(dict)
    for cohort in site.history.cohorts():
        if cohort.is_here or not cohort.simulated:
            for key in cohort.splits.keys() & keys:
                runs[cohort.run][key] = cohort.splits[key]
    return {
        "listed": len(site.opt_out_list),
        "patients": site.opted_out.patients,
        "files": len(site.opted_out.names),
        "earlier_runs": {
            run: {split: list(places.values()).count(place) for place, split in enumerate(SPLITS)}
            for run, places in sorted(runs.items())
        },
    }


def summarise(site: Site) -> dict[str, Any]:
    films, names = site.inventory.films, label_names(site.classes)
    groups = defaultdict(list)
    for film in films:
        groups[film.label, film.split].append(film.person)
    counts = Counter(film.label for film in films)
    labels = sorted({*range(len(site.classes)), *counts})
    return {
        "usable": len(films),
        "classes": {names[label]: counts[label] for label in labels},
        "patients": len({film.person for film in films}),
        "splits": {
            split: {
                names[label]: {"films": len(groups[label, split]), "patients": len(set(groups[label, split]))}
                for label in labels
            }
            for split in SPLITS
        },
        "skipped": [asdict(finding) for finding in site.inventory.skipped],
        "problems": [asdict(problem) for problem in site.inventory.problems],
        "warnings": _warnings(site),
        "not_frontal": _not_frontal(site),
        "by_date": vars(site.pairing) if site.pairing else None,
        "opt_out": _opt_out(site),
    }


def check_site(folder: Path, state: State, classes: tuple[str, ...], previews: Path | None) -> dict[str, Any]:
    try:
        classes = TypeAdapter(Classes).validate_python(classes)
    except ValidationError as error:
        raise InputError(*(f"--classes: {line}" for line in complaints(error))) from error
    try:
        site = Site(folder, state, classes, None)
    except InputError as error:
        return {
            "usable": 0,
            "classes": {},
            "patients": 0,
            "splits": {},
            "skipped": [],
            "problems": [asdict(Problem.from_line(line, folder)) for line in error.lines],
            "warnings": [],
            "not_frontal": None,
            "by_date": None,
            "opt_out": None,
        }
    if previews:
        write_previews(site, previews)
    return summarise(site)
