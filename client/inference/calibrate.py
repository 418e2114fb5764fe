"""`flwr-client calibrate`: one cut-off from a hospital's own films. No weight and no probability changes."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cxrfed.client.config.policy import MIN_PATIENTS
from cxrfed.client.hospital import Hospital
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.inference.cutoffs import RatePromise, films_to_fit, trained_patients, with_cut
from cxrfed.client.inference.targets import Target, describe_rates, find_target
from cxrfed.client.inference.unlabelled import with_unlabelled
from cxrfed.client.labels.inventory import Film
from cxrfed.client.scoring.scores import judge_all, scored_films
from cxrfed.client.site.site import Site, open_site
from cxrfed.common.errors import InputError
from cxrfed.common.figures import with_interval
from cxrfed.common.metrics.calibration import scaling, verdict_on
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.metrics.thresholds import one_each
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.records.metadata import Judgement, ModelRecord, Verdict
from cxrfed.common.storage import to_plain

log = logging.getLogger(__name__)


def _films(
    site: Site,
    dataset: str | None,
    record: ModelRecord,
    promise: RatePromise,
    *,
    include_trained: bool,
    include_test: bool,
) -> tuple[Site, list[Film]]:
    has_labels = bool(site.inventory.films)
    if promise.kind == "flag rate":
        site = with_unlabelled(site).within(dataset)
    else:
        site = site.within(dataset)
        # A few labelled films are enough, so the sheet need not be finished.
        causes = {problem.cause for problem in site.inventory.problems if problem.stops_training}
        site.require_usable(leave_out_bad_rows=causes == {"empty label"})
    if not site.inventory.films:
        raise InputError(f"{site.root}: holds no frontal chest film. `flwr-client check` says what it holds.")
    # No run can have used a folder without labels, so there only the record of its patients counts.
    films = films_to_fit(site, record, include_trained=include_trained or not has_labels, include_test=include_test)
    seen = trained_patients(site, record)
    unseen = [film for film in films if film.person not in seen]
    if include_trained and len(unseen) < len(films):
        log.warning(f"The model has seen the patients of {len(films) - len(unseen)} films, so the rate may not hold.")
    if not site.knows_patients:
        log.info("Some films have no patient id. Each of those counts as a patient.")
    return site, films if include_trained else unseen


def _confirmed(record: ModelRecord, target: Target, films: ScoredFilms, folder: Path) -> ModelRecord:
    """A cut-off would make the model assert an answer that it left open, so these films must show that it can tell."""
    task, judgements = record.task, record.judgements
    aurocs = Metrics(films.tally(), films.calls).pair_aurocs()
    for pair in target.indistinct(films.calls):
        fewest = min(len(one_each(films.patients, side)) for side in films.contrast_sides(pair))
        auroc = aurocs[pair] if fewest >= MIN_PATIENTS else None
        if verdict_on(auroc) is not Verdict.SUPPORTED:
            sides = " and of ".join(map(task.spelt, task.pairs[pair].answers))
            cause = (
                f"these films do not show it either: their AUROC is {with_interval(auroc)}. Label more films, or try "
                "`flwr-client adapt`."
                if auroc
                else f"these films are too few to confirm it. Label at least {MIN_PATIENTS} patients of {sides}."
            )
            raise InputError(f"{folder}: the model is not shown to recognise {target.name}, and {cause}")
        assert auroc
        log.info(f"These films confirm {task.pairs[pair].title}, with an AUROC of {with_interval(auroc)}.")
        judgements[pair] = Judgement(Verdict.SUPPORTED, auroc)
    scalings = list(record.scalings)
    judged = scaling(task, target.question, np.ones(len(task.classes)), judgements)
    scalings[target.question] = dataclasses.replace(
        scalings[target.question], verdict=judged.verdict, auroc=judged.auroc, pairs=judged.pairs
    )
    return dataclasses.replace(record, scalings=tuple(scalings))


def _odds(site: Site, target: Target, promise: RatePromise, films: ScoredFilms) -> np.ndarray:
    """[patient]. A film that an earlier question turns away is missed at any threshold."""
    own = one_each(films.patients, promise.patients(target, films.labels))
    odds, task = films.odds_of(target.classes)[own], target.task
    if promise.kind == "sensitivity" and (given := task.questions[target.question].given):
        lost = ~Target(task, task.answers.index(given)).flagged(films)[own]
        if lost.sum() >= promise.rank(site, target, len(own)):
            raise InputError(
                f"{site.folder}: {lost.sum()} of these {len(own)} patients with {target.name} are not called {given}, "
                f"and no cut-off for {target.name} overrules that. First run calibrate with --finding {given} and a "
                "higher --sensitivity, then this command on the model that it writes."
            )
        odds[lost] = -np.inf
    return odds


def fit_cutoff(
    model: SavedModel, site: Site, films: FilmSet, promise: RatePromise, target: Target
) -> tuple[SavedModel, dict[str, Any]]:
    """The model with its new cut-off, and what `--json` prints."""
    record = model.record
    promise.rank(site, target, films[promise.patients(target, films.labels)].patient_count)  # before the slow part
    scores = judge_all(model, films)[0]
    before = scored_films(model, films, scores)

    is_indistinct = bool(target.indistinct(model.calls))
    confirmed = is_indistinct or any(each.confirmed for each in record.cutoffs if each.finding == target.name)
    if is_indistinct:
        record = _confirmed(record, target, before, site.folder)
    (threshold,) = promise.thresholds(site, target, _odds(site, target, promise, before)[:, None])
    record = with_cut(record, target, threshold)
    after = scored_films(model.with_record(record), films, scores)
    cutoff = dataclasses.replace(promise.cutoff(site, target, [target.answer], after), confirmed=confirmed)
    return model.with_record(dataclasses.replace(record, cutoffs=(*record.cutoffs, cutoff))), to_plain(cutoff) | {
        "threshold": threshold,
        "before": None if is_indistinct else target.rates(before),
        "after": target.rates(after),
    }


def calibrate(
    model: SavedModel,
    hospital: Hospital,
    promise: RatePromise,
    finding: str | None = None,
    *,
    include_trained: bool = False,
    include_test: bool = False,
    dataset: str | None = None,
) -> tuple[SavedModel, dict[str, Any]]:
    """`fit_cutoff` on the patients whom the model has not seen. Those whose labels chose it are recorded."""
    record = model.record
    target = find_target(record.task, finding, "--finding")
    site = open_site(hospital, record.task, record.preprocessing)
    site, chosen = _films(site, dataset, record, promise, include_trained=include_trained, include_test=include_test)
    films, is_indistinct = site.film_set(chosen), bool(target.indistinct(model.calls))
    calibrated, found = fit_cutoff(model, site, films, promise, target)
    if is_indistinct or promise.kind != "flag rate":
        used = promise.patients(target, films.labels)
        site.history.note_adaptation(found["id"], [film for film, own in zip(chosen, used) if own or is_indistinct])
    return calibrated, found


def describe_cutoff(found: dict[str, Any]) -> Iterator[str]:
    name, bound = found["finding"], "at most" if found["kind"] == "flag rate" else "at least"
    yield f"A film is now called {name} from a probability of {found['threshold']:.6g}."
    yield (
        f"With {100 * found['confidence']:g}% confidence, the {found['kind']} on new patients like these "
        f"{found['patients']:,} is {bound} {found['rate']:g}."
    )
    yield from describe_rates(found["after"], found["before"])
