"""What a run's replies tell someone who holds the pictures about whose films were used.

    python -m benchmarks.membership data=DIR [SETTING=VALUE ...]

Each site runs with a random half of its patients. The attacker holds every candidate's films with their site, split
and label, has the weights of every request, and sees each site's own replies, as if secure aggregation were off.
Each number in a reply is linearised in the candidates, and their membership is estimated from all the numbers by
least squares. The figure is the AUROC of that estimate: 0.5 is a guess. The task must be one of classes, not findings.
"""

import dataclasses
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from scipy.special import logsumexp

import cxrfed
from cxrfed.client.answers.plain_handler import PlainHandler
from cxrfed.client.answers.shared_results import SharedResults, reply_about, shared_tally
from cxrfed.client.config.policy import MIN_PATIENTS, Policy
from cxrfed.client.images.film_set import FilmSet, SiteFilms
from cxrfed.client.patients.groups import GroupedFilms
from cxrfed.client.scoring.scores import score
from cxrfed.common.config.training import LocalTrainConfig
from cxrfed.common.metrics import bins, calibration, histograms, tally
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.tally import ScoredFilms, Tally, exact_auroc
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.network import Classifier
from cxrfed.common.models.predictor import Predictor
from cxrfed.common.protocol.messages import Fit, Histograms, Placements, Plan, Scores, Scoring
from cxrfed.common.protocol.vector import Layout
from cxrfed.common.terminal import print_table

# The rows that are not held to the limit of 0.6.
WEIGHTS = "the weights, by a threshold on the loss"
FINE_BINS = "control: a histogram of 8,192 bins, which is not sent"
EXACT_SUMS = "control: PixelSums without rounding, which is not sent"
_DRAWS = 30  # of other halves, which measure what the linear model misses
_VALIDATION_DRAWS = 3
_ADDED_FILMS = 150  # for each site

Statistic = Callable[[ScoredFilms], np.ndarray]


@dataclass(frozen=True)
class Seen:
    request: Scoring
    reply: Any
    candidates: ScoredFilms
    subgroups: np.ndarray | None = None  # [candidate, attribute]


@dataclass
class Watch:
    """What the attacker knows of one site, and the truth."""

    plan: Plan
    candidates: dict[str, FilmSet]  # by split
    members: dict[str, np.ndarray]  # by split: the patients who were used
    seen: list[Seen] = field(default_factory=list)


def half(films: FilmSet | ScoredFilms, random: np.random.Generator) -> np.ndarray:
    """Half of each label's patients."""
    patients, first = np.unique(films.patients, return_index=True)
    order = np.lexsort((random.random(len(patients)), films.labels[first, 0]))
    return patients[order][random.integers(2) :: 2]


def watch_run(words: Sequence[str], out: Path) -> dict[str, Watch]:
    watches: dict[str, Watch] = {}

    class Watched(PlainHandler):
        def __init__(self, site: str, plan: Plan, films: SiteFilms, policy: Policy, folder: Path) -> None:
            random = np.random.default_rng([plan.seed, *site.encode()])
            members = {split: half(each, random) for split, each in films.splits.items()}
            self.watch = watches.setdefault(site, Watch(plan, films.splits, members))
            halves = {split: each[np.isin(each.patients, members[split])] for split, each in films.splits.items()}
            deployed = dataclasses.replace(policy, min_patients=MIN_PATIENTS)
            super().__init__(site, plan, dataclasses.replace(films, splits=halves), deployed, folder)
            self.candidates = {
                split: each[np.isin(each.labels[:, 0], self._splits[split].counted.labels)]
                for split, each in films.splits.items()
            }
            whole = {split: GroupedFilms(each, each.labels) for split, each in self.candidates.items()}
            self.attacker = SharedResults(whole, 1)

        def answer(self, request: Any, model: Classifier, layout: Layout) -> Any:
            reply = super().answer(request, model, layout)
            if not isinstance(request, Scoring):
                return reply
            if len(films := self.candidates[request.split]):
                scored = self.attacker._scored(request, model)
                self.watch.seen.append(Seen(dataclasses.replace(request, weights=None), reply, scored, films.subgroups))
            return reply

    with mock.patch("cxrfed.client.answers.responder.PlainHandler", Watched):
        cxrfed.simulate(*words, out=out, secure_aggregation=False)
    return watches


def _tally_numbers(own: Tally, sent: Tally) -> np.ndarray:
    """Those of `own` that `sent` has too."""
    figures = [(own.loss, sent.loss or None), (own.calibration_error, sent.calibration_error)]
    figures.append((own.correlation, sent.correlation))
    figures += zip(own.auroc + own.auprc, sent.auroc + sent.auprc)
    rates = own.confusion / np.maximum(own.films, 1)[:, None]
    return np.array([*rates.ravel(), *(mine or 0 for mine, theirs in figures if theirs is not None)])


def _histogram_numbers(seen: Seen, members: ScoredFilms) -> tuple[Statistic, np.ndarray]:
    """The attacker is given all that shaped them: the merged bins' edges and counts, and the rough shapes."""
    rows = []
    for index, side, chosen in histograms.label_groups(members, MIN_PATIENTS):
        if seen.reply.counts[index, side].any():
            sign = 1 - 2 * side
            odds = sign * members.odds[chosen, index]
            order = np.argsort(odds, kind="stable")
            cells = bins.position_of(odds[order]).astype(int)
            edges = bins.merged_edges(cells, members.patients[chosen][order], MIN_PATIENTS)
            rows.append(
                (
                    index,
                    members.labels[chosen][0, 0],
                    sign,
                    bins.odds_at(edges[:0] if seen.request.blank_lungs else edges),
                )
            )

    def statistic(films: ScoredFilms) -> np.ndarray:
        numbers = []
        for index, label, sign, edges in rows:
            odds = sign * films.odds[films.with_label(label), index]
            numbers += [*(odds[:, None] < edges).mean(axis=0), *bins.rough_shape(odds)]
        return np.array(numbers)

    return statistic, statistic(members)


def _fit_numbers(seen: Seen) -> Statistic:
    request: Any = seen.request
    task = seen.candidates.task

    def contrasts(films: ScoredFilms) -> list[calibration.SiteContrast]:
        about = films.labels, films.log_probabilities
        return [calibration.SiteContrast(task, question, *about) for question in range(len(task.questions))]

    intercepts = [cache(each.intercepts) for each in contrasts(seen.candidates)]

    def statistic(films: ScoredFilms) -> np.ndarray:
        own = contrasts(films)
        if request.slopes:
            return np.concatenate([each.offsets(slope) for each, slope in zip(own, request.slopes)])
        if len(films.labels) > 0.9 * len(seen.candidates.labels):
            # To first order, one patient's effect on the least loss does not depend on fitting the intercepts again.
            for each, fitted in zip(own, intercepts):
                each.intercepts = fitted  # type: ignore[method-assign]
        return np.concatenate([each.losses() for each in own]) / len(films.labels)

    return statistic


def _numbers(seen: Seen, members: ScoredFilms) -> tuple[Statistic, np.ndarray]:
    """How a reply's numbers follow from any films, as means, and the numbers that were sent."""
    request: Any = seen.request
    reply = seen.reply
    match reply:
        case Scores():
            sent = _tally_numbers(reply.tally, reply.tally)
            return lambda films: _tally_numbers(shared_tally(films, request, MIN_PATIENTS), reply.tally), sent
        case Histograms():
            return _histogram_numbers(seen, members)
        case Placements():
            pooled = ScoreHistograms(request.pooled)
            sizes = np.array([[side.sum() for side in members.sides(index)] for index in range(len(pooled.counts))])

            def ranks(films: ScoredFilms) -> np.ndarray:
                """As if each side had as many films as the members'."""
                shares = np.zeros(len(sizes))
                for index in filter(pooled.has_both_sides, range(len(sizes))):
                    for side, chosen in enumerate(films.sides(index)):
                        sides = [films.odds[chosen & (side == each), index] for each in (0, 1)]
                        shares[index] += pooled._ranks(index, *sides) * sizes[index, side] / max(chosen.sum(), 1)
                return shares

            return ranks, reply.sums[:, 0]
        case Fit():
            return _fit_numbers(seen), reply.values.ravel() / (1 if request.slopes else len(members.labels))
    raise TypeError(f"no attack on {type(reply).__name__}")


@dataclass(frozen=True)
class Linearised:
    influence: np.ndarray  # [number, candidate]: what it adds as a member, and takes away otherwise
    surprise: np.ndarray  # [number]: what was sent, less what a random half gives
    noise: np.ndarray  # [number]: the variance that rounding and the linearisation leave


def _exact_shape(odds: np.ndarray) -> tuple[float, float, float]:
    return odds.mean(), np.abs(odds - odds.mean()).mean(), (odds < odds.mean()).mean()


@contextmanager
def _unrounded() -> Iterator[None]:
    with (
        mock.patch.multiple(tally, _DIGITS=12, _ERRORS_A_STEP=1e-9),
        mock.patch.multiple(calibration, _LOSS_STEP=1e-12, _OFFSET_STEP=1e-12),
        mock.patch.object(bins, "rough_shape", _exact_shape),
    ):
        yield


def _linearised(seen: Seen, patients: np.ndarray, members: np.ndarray) -> Linearised:
    films = seen.candidates
    of_films, sent = _numbers(seen, films[np.isin(films.patients, members)])
    subgroups = getattr(seen.reply, "subgroups", ())
    sent = np.concatenate([sent, *(_tally_numbers(each.tally, each.tally) for each in subgroups)])

    def statistic(which: np.ndarray) -> np.ndarray:
        numbers = [of_films(films[which])]
        for each in subgroups:
            inside = (seen.subgroups[:, each.attribute] == each.subgroup) & (each.tally.films[films.labels[:, 0]] > 0)
            numbers.append(_tally_numbers(films[which & inside].tally(), each.tally))
        return np.concatenate(numbers)

    with _unrounded():
        whole = statistic(np.ones(len(films.labels), bool))
        influence = np.stack([whole - statistic(films.patients != patient) for patient in patients], axis=1)
    random = np.random.default_rng(0)
    halves = [half(films, random) for _ in range(_DRAWS)]
    missed = [
        statistic(np.isin(films.patients, each)) - influence @ (2 * np.isin(patients, each) - 1) for each in halves
    ]
    return Linearised(influence, sent - np.mean(missed, axis=0), np.var(missed, axis=0))


def _estimate(parts: Sequence[Linearised]) -> np.ndarray:
    """[candidate]: the posterior mean of membership, as -1 to 1, were everything normal."""
    influence, surprise, noise = (np.concatenate(each) for each in zip(*map(dataclasses.astuple, parts)))
    scale = np.sqrt((influence**2).sum(axis=1) + noise) + 1e-9
    influence, surprise, noise = influence / scale[:, None], surprise / scale, noise / scale**2
    return influence.T @ np.linalg.solve(influence @ influence.T + np.diag(noise + 1e-3), surprise)


Guesses = Iterator[tuple[str, np.ndarray, np.ndarray]]  # the attack's name, its scores, and the truth


def attack_scores(watch: Watch) -> Guesses:
    for split, what in (("test", "test films"), ("val", "validation films"), ("train", "training films")):
        if not (replies := [seen for seen in watch.seen if seen.request.split == split]):
            continue
        films, members = replies[0].candidates, watch.members[split]
        patients, owners = np.unique(films.patients, return_inverse=True)
        truth = np.isin(films.patients, members)
        by_kind = defaultdict(list)
        for seen in replies:
            name = f"{what}: {type(seen.reply).__name__}{', lungs blanked' * seen.request.blank_lungs}"
            by_kind[name].append(_linearised(seen, patients, members))
        for name, parts in by_kind.items():
            yield name, _estimate(parts[-1:] if split == "val" and "Scores" in name else parts)[owners], truth
        everything = [part for parts in by_kind.values() for part in parts]
        yield f"{what}: all replies of the run together", _estimate(everything)[owners], truth
        if split == "test":
            filled = ScoreHistograms.fine(films[truth]).counts.sum(axis=1) > 0
            cells = bins.position_of(films.odds).astype(int)
            for seen in replies:
                if isinstance(seen.reply, Histograms) and not seen.request.blank_lungs:
                    density = seen.reply.counts.sum(axis=1)[np.arange(len(filled)), cells]
                    yield (
                        "test films: Histograms, by how full a film's bins are",
                        np.log(density + 1e-9).sum(axis=1),
                        truth,
                    )
            yield FINE_BINS, filled[np.arange(len(filled)), cells].all(axis=1).astype(float), truth


def redrawn(watch: Watch, draw: int) -> Watch:
    """The same requests, answered about another half of the validation patients. The weights never saw either."""
    seen = [each for each in watch.seen if each.request.split == "val"]
    members = half(seen[0].candidates, np.random.default_rng([draw, len(seen[0].candidates.labels)])) if seen else []
    replies = (
        reply_about(each.candidates[np.isin(each.candidates.patients, members)], each.request, MIN_PATIENTS)
        for each in seen
    )
    return Watch(watch.plan, {}, {"val": members}, [dataclasses.replace(a, reply=b) for a, b in zip(seen, replies)])


def attack_pixel_sums(plan: Plan, films: FilmSet, folder: Path) -> Guesses:
    """Two runs' sums, with one film added between them. The attacker asks which of two candidates it was."""
    random = np.random.default_rng(0)
    films = films[films.labels[:, 0] == np.bincount(films.labels[:, 0]).argmax()]
    plan = dataclasses.replace(plan, recipe=LocalTrainConfig())

    def survey(which: np.ndarray) -> np.ndarray:
        splits = {"train": films[which], "val": films[:0], "test": films[:0]}
        return PlainHandler("site", plan, SiteFilms(splits), Policy(min_patients=1), folder).survey().vector[1:]

    for _ in range(_ADDED_FILMS):
        added, other, *before = random.permutation(len(films))[:12]
        pixels = films[np.array([added, other])].pixels() / 255
        own = np.stack([pixels.mean(axis=(1, 2)), np.square(pixels).mean(axis=(1, 2))], axis=1)
        difference = survey(np.array([added, *before])) - survey(np.array(before))
        for name, seen in (("training films: PixelSums of two runs", difference), (EXACT_SUMS, own[0])):
            yield name, -np.linalg.norm(own - seen, axis=1), np.array([True, False])


def _attack_weights(watch: Watch, model: Predictor) -> Guesses:
    """Losses are ranked among films of the same site and label."""
    films = watch.candidates["train"]
    labels = films.labels[:, 0]
    allowed = model.spec.task.members[labels]
    likelihood = logsumexp(np.where(allowed, score(model, films), -np.inf), axis=1)
    for label in np.unique(labels):
        own = likelihood[labels == label]
        ranks = (own[:, None] > own).mean(axis=1) + (own[:, None] == own).mean(axis=1) / 2
        yield WEIGHTS, ranks, np.isin(films.patients[labels == label], watch.members["train"])


def aurocs(guesses: Iterable[tuple[str, np.ndarray, np.ndarray]]) -> dict[str, tuple[int, float]]:
    """By attack: the number of candidate films, and the membership AUROC over all sites."""
    found = defaultdict(list)
    for name, scores, truth in guesses:
        found[name].append((scores, truth))
    results = {}
    for name, parts in sorted(found.items()):
        scores, truth = (np.concatenate(each) for each in zip(*parts))
        results[name] = len(truth), exact_auroc(scores[truth], scores[~truth])
    return results


def attack(watches: dict[str, Watch], run: Path) -> dict[str, tuple[int, float]]:
    model, guesses = Predictor(*load_model(run / "model")), []
    for watch in watches.values():
        guesses += attack_scores(watch)
        if len(watch.candidates["train"]):
            guesses += attack_pixel_sums(watch.plan, watch.candidates["train"], run)
            guesses += _attack_weights(watch, model)
    return aurocs(guesses)


def main(words: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        watches = watch_run(words, run)
        results = attack(watches, run)
    for draw in range(2, _VALIDATION_DRAWS + 1):
        found = aurocs(guess for watch in watches.values() for guess in attack_scores(redrawn(watch, draw)))
        results |= {f"{name}, draw {draw}": each for name, each in found.items()}
    print_table(
        ["attack", "candidates", "AUROC"], ([name, count, f"{auroc:.2f}"] for name, (count, auroc) in results.items())
    )


if __name__ == "__main__":
    main(sys.argv[1:])
