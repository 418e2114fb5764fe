"""`flwr-client check`: what a site holds, told to the people who can mend it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cxrfed.client.config.policy import Policy
from cxrfed.client.hospital import Hospital
from cxrfed.client.images.contact_sheet import write_contact_sheet
from cxrfed.client.labels.inventory import Film, Problem
from cxrfed.client.patients.history import name_key, patient_key
from cxrfed.client.site.datasets import summarise_dataset
from cxrfed.client.site.previews import write_previews
from cxrfed.client.site.site import Site, open_site
from cxrfed.client.site.tasks import task_options
from cxrfed.client.state import StateFolder
from cxrfed.common.errors import InputError
from cxrfed.common.fields import SPLITS
from cxrfed.common.storage import to_plain
from cxrfed.common.task.task import UNKNOWN, Task

_MIN_FILMS = 5


def _predicts_label(films: list[Film], topic: int, clue: Callable[[Film], Hashable]) -> float | None:
    """The balanced accuracy of the clue alone, judging each film by the others, if it is halfway to perfect."""
    totals = Counter(film.labels[topic] for film in films)
    labels = [label for label, count in totals.items() if count >= _MIN_FILMS and label != UNKNOWN]
    groups: dict[Hashable, Counter[int]] = defaultdict(Counter)
    for film in films:
        groups[clue(film)][film.labels[topic]] += 1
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


def _shortcut_warnings(films: list[Film], task: Task) -> list[str]:
    clues: list[tuple[str, Callable[[Film], Hashable]]] = [
        ("view", lambda film: film.view),
        ("image size", lambda film: film.entry.size),
        ("image size", lambda film: (film.entry.size[0] * film.entry.size[1]).bit_length()),
    ]
    scores = {
        (name, "the label" if len(task.topics) == 1 else task.title(question)): score
        for topic, question in enumerate(task.topics)
        for name, clue in clues
        if (score := _predicts_label(films, topic, clue))
    }
    return [
        f"The {name} alone predicts {what} (balanced accuracy {score:.2f}), so a model may learn it instead of "
        "the disease. Add films in which the two do not go together."
        for (name, what), score in scores.items()
    ]


def _findings(site: Site) -> dict[str, dict[str, int]]:
    counts = Counter(label for film in site.inventory.films for label in film.labels)
    return {
        site.task.labels[label]: {
            "present": counts[label],
            "absent": counts[absence],
            "unknown": len(site.inventory.films) - counts[label] - counts[absence],
        }
        for label, absence in site.reader.vocabulary.absence.items()
    }


def _not_recorded(site: Site) -> list[str]:
    return [name for name, films in _findings(site).items() if films["unknown"] == len(site.inventory.films) > 0]


def _finding_warnings(site: Site) -> list[str]:
    warnings, reader = [], site.reader
    by_choice = [site.task.labels[label] for label in sorted(reader.left_out)]
    if by_choice:
        warnings.append(
            f"Not recorded here, by `findings:` in site.yaml: {', '.join(by_choice)}. Unknown in every film."
        )
    if unnamed := [name for name in _not_recorded(site) if name not in by_choice]:
        warnings.append(
            f"Not recorded here, since no column or label says present or absent: {', '.join(unnamed)}. Unknown in "
            "every film, not absent. If your readers look for one and never found it, list all that they look for "
            "under `findings:` in site.yaml."
        )
    if reader.has_blanks and (site.task.findings or reader.has_ticks_only):
        warnings.append(
            "An empty cell counts as absent, since the findings' columns hold only ticks. If it means that nobody "
            "looked, put `labels: {blank: unknown}` in site.yaml."
            if reader.has_ticks_only
            else "An empty cell counts as unknown, unless its row is marked No Finding. If it means absent, as is "
            "usual for CheXpert, put `labels: {blank: absent}` in site.yaml."
        )
    return warnings


def _warnings(site: Site) -> list[str]:
    warnings = _shortcut_warnings(site.inventory.films, site.task) + _finding_warnings(site) + site.inventory.warnings
    if site.inventory.held_in_earlier_split:
        warnings.append(site.held_splits_notice)
    warnings += [
        f"{folder} is gone or has no site.yaml, so its opt-out list holds as it last was ({count:,} ids). To end that, "
        "put a site.yaml there that names no list."
        for folder, count in site.hospital.lost_lists().items()
    ]
    if site.site_file.opt_out and site.hospital.opt_outs() and not site.opted_out.files:
        warnings.append(
            "No film here is of a patient on the opt-out list. Check that its ids are those of films or sheet."
        )
    return warnings


def _not_frontal(site: Site) -> dict[str, Any] | None:
    """Labelled films that were left out by their look."""
    target, doubted = site.hospital.store.contact_sheet, site.inventory.doubted
    if not doubted:
        target.unlink(missing_ok=True)
        return None
    write_contact_sheet(site.root, [(name, f"{label}: {why}") for name, (label, why) in doubted.items()], target)
    return {"classes": dict(Counter(label for label, _ in doubted.values())), "contact_sheet": str(target)}


def _opt_out(site: Site) -> dict[str, Any] | None:
    opt_outs = site.hospital.opt_outs()
    if not (opt_outs or site.site_file.opt_out):
        return None
    keys = {*map(patient_key, opt_outs.ids | site.opted_out.ids), *map(name_key, site.opted_out.files)}
    runs: dict[str, dict[int, int]] = defaultdict(dict)
    for cohort in site.history.cohorts():
        if cohort.is_here or not cohort.simulated:
            for key in cohort.splits.keys() & keys:
                runs[cohort.run][key] = cohort.splits[key]
    return {
        "listed": len(opt_outs),
        "patients": site.opted_out.patients,
        "files": len(site.opted_out.files),
        "earlier_runs": {
            run: {split: list(places.values()).count(place) for place, split in enumerate(SPLITS)}
            for run, places in sorted(runs.items())
        },
    }


def _policy(policy: Policy) -> dict[str, Any]:
    """As it holds, with the defaults filled in."""
    return to_plain(policy) | {
        "min_patients": policy.floor,
        "min_contributors": policy.contributors_needed(2),
        "needs_secure_sums": policy.needs_secure_sums,
        "refuses_unmasked": policy.refuses_unmasked,
    }


def _summary(site: Site) -> dict[str, Any]:
    films, task, names = site.inventory.films, site.task, site.task.labels
    groups = defaultdict(list)
    for film in films:
        for label in film.labels:
            groups[label, film.split].append(film.person)
    counts = Counter(label for film in films for label in film.labels)
    labels = [*task.named, *sorted(label for label in counts if label >= len(task.classes))]
    return {
        "usable": len(films),
        "policy": _policy(site.site_file.policy),
        "classes": {names[label]: counts[label] for label in labels},
        "sheets": site.inventory.sheets,
        "corrected": sum(film.corrected for film in films),
        "findings": _findings(site),
        "not_recorded": _not_recorded(site),
        "unknown_labels": dict(site.inventory.unknown_words.most_common()),
        "advice": site.reader.advice if site.inventory.unknown_words else None,
        "fitting_tasks": site.reader.fitting_tasks,
        "patterns": site.reader.taken_by_patterns(),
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


def check_site(
    folder: Path, state: StateFolder, task: Task, previews: Path | None, source: str = "", dataset: str | None = None
) -> dict[str, Any]:
    """`source` says where the task came from."""
    summary: dict[str, Any] = {
        "task": {"options": task_options(task, state), "from": source},
        "dataset": dataset,
        **dict.fromkeys(("usable", "patients", "corrected"), 0),
        **{key: {} for key in ("classes", "findings", "splits", "unknown_labels", "patterns", "datasets")},
        **{key: [] for key in ("sheets", "not_recorded", "fitting_tasks", "skipped", "problems", "warnings")},
        **dict.fromkeys(("policy", "advice", "not_frontal", "by_date", "opt_out")),
    }

    def look() -> dict[str, Any]:
        site = open_site(hospital, task, None)
        if previews:
            write_previews(site, previews)
        datasets = {
            name: summarise_dataset(each, site.inventory.films, site.why_outside(name))
            for name, each in site.site_file.datasets.items()
        }
        return _summary(site.within(dataset)) | {"datasets": datasets}

    try:
        hospital = Hospital(state, folder)
        return summary | hospital.heeding_opt_outs(look)
    except InputError as error:
        return summary | {"problems": [asdict(Problem.from_line(line, folder)) for line in error.lines]}
