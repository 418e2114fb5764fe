"""Two models on the same patients, whom neither has seen, for `evaluate --against` and `use`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cxrfed.client.config.policy import MIN_PATIENTS
from cxrfed.client.hospital import Hospital
from cxrfed.client.inference.cutoffs import cutoff_patients
from cxrfed.client.inference.evaluate import describe_left_out
from cxrfed.client.inference.paired import auroc_of, estimate_from, resamples
from cxrfed.client.inference.targets import Target, leading_targets
from cxrfed.client.scoring.scores import judge_all, scored_films
from cxrfed.client.site.held_out_patients import films_to_score
from cxrfed.client.site.site import open_site
from cxrfed.common.errors import InputError
from cxrfed.common.figures import listed
from cxrfed.common.intervals import Estimate
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.storage import to_plain
from cxrfed.common.terminal import one_line, print_table

BETTER, WORSE, UNCLEAR, TOO_FEW = "better", "worse", "no clear difference", "too few patients"
_AUROC, _BALANCED = "AUROC", "balanced accuracy"

Measure = Callable[[np.ndarray], float]  # of how often each film counts


class NoLabelledFilms(InputError):
    pass


@dataclass(frozen=True)
class Figure:
    name: str
    finding: str  # empty for the mean over the findings
    patients: int
    first: float
    second: float
    difference: Estimate


@dataclass(frozen=True)
class Comparison:
    names: tuple[str, str]
    verdict: str  # of the first
    text: str
    films: int
    patients: int
    cutoff_patients: int  # who count for the AUROC alone
    figures: list[Figure]
    notes: list[str]

    def summary(self) -> dict[str, Any]:
        return to_plain(self)

    def print(self) -> None:
        print(one_line(self.text))
        if self.figures:
            print_table(["", "patients", *self.names, "difference (95% interval)"], map(_cells, self.figures))
        print(*map(one_line, self.notes), sep="\n")


def _cells(figure: Figure) -> list[str]:
    title = f"{figure.name}, {figure.finding}" if figure.finding else f"mean {figure.name}"
    difference = "{value:+.3f} ({low:+.3f} to {high:+.3f})".format_map(vars(figure.difference))
    return [title, f"{figure.patients:,}", f"{figure.first:.3f}", f"{figure.second:.3f}", difference]


def _share(hits: np.ndarray, among: np.ndarray) -> Measure:
    sides = np.stack([hits & among, among]).astype(float)

    def share(weights: np.ndarray) -> float:
        right, total = sides @ weights
        return right / total if total else np.nan

    return share


@dataclass(frozen=True)
class _Paired:
    """A figure of each model, on these films."""

    name: str
    finding: str
    among: np.ndarray
    values: np.ndarray  # [resample, model]

    def figure(self, patients: np.ndarray) -> Figure:
        (first, second), count = self.values[0].tolist(), len(np.unique(patients[self.among]))
        return Figure(self.name, self.finding, count, first, second, estimate_from(self.values @ [1, -1]))


def _mean(name: str, parts: Sequence[_Paired]) -> _Paired:
    finding = parts[0].finding if parts[0].finding == parts[-1].finding else ""
    among, values = np.any([each.among for each in parts], axis=0), np.mean([each.values for each in parts], axis=0)
    return _Paired(name, finding, among, values)


def _of_finding(both: list[tuple[Target, ScoredFilms]], counts_for_calls: np.ndarray) -> list[_Paired]:
    """A film counts where its label means the same under both models' tasks. A call that is left open flags nobody."""
    name, patients = both[0][0].name, both[0][1].patients
    positive, negative = np.all([target.sides(films.labels) for target, films in both], axis=0)

    def is_enough(among: np.ndarray) -> bool:
        return len(np.unique(patients[among])) >= MIN_PATIENTS

    found: list[tuple[str, np.ndarray, list[Measure]]] = []
    if is_enough(positive) and is_enough(negative):
        areas = [auroc_of(films.odds_of(target.classes), positive, negative) for target, films in both]
        found.append((_AUROC, positive | negative, areas))
    flags = [target.flagged(films) & (not target.indistinct(films.calls)) for target, films in both]
    for rate, side, right in (("sensitivity", positive, True), ("specificity", negative, False)):
        if is_enough(among := side & counts_for_calls):
            found.append((rate, among, [_share(each == right, among) for each in flags]))
    values = np.array([[[each(weights) for each in own] for *_, own in found] for weights in resamples(patients)])
    return [_Paired(figure, name, among, values[:, place]) for place, (figure, among, _) in enumerate(found)]


def _verdict(names: tuple[str, str], overall: dict[str, Figure], *, has_own_cutoff: bool) -> tuple[str, str]:
    """The ranking decides, and then the calls. A hospital's own cut-off may give up balanced accuracy on purpose."""
    first, second = names
    if _AUROC not in overall:
        need = f"{MIN_PATIENTS} patients with a finding, and {MIN_PATIENTS} without it, whom neither has seen"
        return TOO_FEW, f"It is not known whether {first} is better than {second}. That needs {need}."
    ranking, calls = overall[_AUROC].difference, overall.get(_BALANCED)
    if ranking.high < 0:
        return WORSE, f"Here, {first} is clearly worse than {second}: it ranks patients less well."
    if calls and calls.difference.high < 0 and not has_own_cutoff:
        why = "more of its calls are wrong, although it ranks patients no worse. Set its cut-off with `calibrate`"
        return WORSE, f"Here, {first} is clearly worse than {second}: {why}."
    if ranking.low > 0:
        return BETTER, f"Here, {first} is clearly better than {second}: it ranks patients better."
    if calls and calls.difference.low > 0:
        return BETTER, f"Here, {first} is clearly better than {second}: more of its calls are right."
    return UNCLEAR, f"These patients show no clear difference between {first} and {second}."


def compare(
    models: tuple[SavedModel, SavedModel], names: tuple[str, str], hospital: Hospital, split: str, dataset: str | None
) -> Comparison:
    """The models may differ in their tasks, and in how they prepare a film."""
    one, other = ({each.name: each for each in leading_targets(model.record.task)} for model in models)
    if not (shared := [name for name in one if name in other]):
        raise InputError(f"{names[0]} and {names[1]}: flag nothing in common, so they cannot be compared.")
    sites, offered, chose = [], [], set()
    for model in models:
        site = open_site(hospital, model.record.task, model.record.preprocessing).within(dataset)
        if {each.cause for each in site.inventory.problems if each.stops_training} == {"no films"}:
            raise NoLabelledFilms(f"{site.folder}: has no labelled films on which to compare the models.")
        site.require_usable()
        sites.append(site)
        offered.append({film.entry.digest: film for film in films_to_score(site, model.record, split)[1]})
        chose |= cutoff_patients(site, model.record)
    if not (pictures := sorted(offered[0].keys() & offered[1].keys())):
        raise InputError(f"{hospital.folder}: has no patient who is new to both models. Add others.")
    sets = [site.film_set([own[picture] for picture in pictures]) for site, own in zip(sites, offered)]
    patients = sets[0].patients
    scored = [
        scored_films(model, replace(films, patients=patients), judge_all(model, films)[0])
        for model, films in zip(models, sets)
    ]
    # A cut-off changes no score, so those who chose one still show the ranking fairly.
    is_new = np.array([offered[0][picture].person not in chose for picture in pictures])
    by_finding = [_of_finding(list(zip((one[name], other[name]), scored)), is_new) for name in shared]
    areas = [each for own in by_finding for each in own if each.name == _AUROC]
    rates = [each for own in by_finding if len(own) == 3 for each in own[1:]]
    means = (_AUROC, areas), (_BALANCED, rates)
    overall = {name: _mean(name, parts).figure(patients) for name, parts in means if parts}
    rest = [each.figure(patients) for own in by_finding for each in own if len(areas) > 1 or each.name != _AUROC]

    whom = "whom neither model has seen" if split in ("auto", "test") else f"of --split {split}"
    notes = [f"Both were tested on the same {len(pictures):,} films of {sets[0].patient_count:,} patients {whom}."]
    if cutoffs := len(np.unique(patients[~is_new])):
        notes.append(f"Of those, {cutoffs:,} set a cut-off, and so count only for the AUROC.")
    for name, own, theirs in zip(names, (one, other), (other, one)):
        if alone := [each for each in own if each not in theirs]:
            notes.append(f"Not compared, since only {name} has it: {listed(alone)}.")
    if few := [name for name, own in zip(shared, by_finding) if not any(each.name == _AUROC for each in own)]:
        notes.append(f"Too few patients with or without it for an AUROC: {listed(few)}.")
    return Comparison(
        names,
        *_verdict(names, overall, has_own_cutoff=bool(models[0].record.cutoffs)),
        films=len(pictures),
        patients=sets[0].patient_count,
        cutoff_patients=cutoffs,
        figures=[*overall.values(), *rest],
        notes=[*notes, *describe_left_out(sites[0])],
    )
