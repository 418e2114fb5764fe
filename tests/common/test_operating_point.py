import dataclasses
import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_softmax, logit, ndtri
from sklearn.metrics import f1_score, precision_recall_curve

from benchmarks import verdicts
from cxrfed.client.inference.adapt import calibrated_layers
from cxrfed.client.inference.prevalence import at_prevalence, parse_prevalence
from cxrfed.common import intervals
from cxrfed.common.config.settings import ModelSpec, Preprocessing
from cxrfed.common.errors import InputError
from cxrfed.common.figures import describe_limits
from cxrfed.common.metrics import calibration
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.tally import exact_auroc
from cxrfed.common.metrics.thresholds import threshold_for_f1, thresholded_classes
from cxrfed.common.models.decisions import class_scores
from cxrfed.common.models.network import Classifier
from cxrfed.common.models.predictor import Predictor, SavedModel
from cxrfed.common.records.metadata import Adaptation, Judgement, ModelRecord, OperatingPoint, Scaling, Verdict
from cxrfed.common.task.catalogue import task_of_classes
from tests.scored import FINDINGS, guessed, scored

SPEC = ModelSpec("test_efficientnet", preprocessing=Preprocessing(32), factorised=True)
TASK = SPEC.task
HIERARCHY = dataclasses.replace(SPEC, factorised=False, hierarchy="hierarchical")
RATES = np.array([0.4, 0.35, 0.25])


def network(**changes):
    return Predictor(Classifier(dataclasses.replace(SPEC, **changes)))


def judged(*verdicts):
    judgements = list(map(Judgement, verdicts))
    scalings = tuple(calibration.scaling(TASK, question, RATES, judgements) for question in (0, 1))
    return OperatingPoint(scalings=scalings, base_rates=tuple(RATES))


def sample(seed, count):
    random = np.random.default_rng(seed)
    return guessed(np.append([0, 1, 2], random.choice(3, count, p=[0.6, 0.3, 0.1])), random, skill=1.5)


def site_scores(random, films, sureness, shifts):
    """Log-likelihood ratios, times `sureness`, plus what the site's scanner adds to each question."""
    labels = np.repeat([0, 1, 2], films)
    # A healthy film looks like either infection as often as a sick one does.
    like_covid = np.where(labels == 0, random.random(len(labels)) < RATES[2] / RATES[1:].sum(), labels == 2)
    sides = np.stack([labels > 0, like_covid], axis=1) - 0.5
    # Evenly spaced quantiles in a random order have no sampling error.
    noise = [[random.permutation(ndtri((np.arange(n) + 0.5) / max(n, 1))) for _ in range(2)] for n in films]
    ratios = sureness * (2 * (2 * sides + np.concatenate(noise, axis=1).T) + shifts)
    logits = [torch.tensor(np.stack([np.zeros(len(labels)), each], axis=1)) for each in ratios.T]
    return labels, class_scores(HIERARCHY, logits).numpy()


def fit(index, sites):
    contrasts = [calibration.SiteContrast(TASK, index, labels[:, None], scores) for labels, scores in sites]
    slope = calibration.best_slope(sum(each.losses() for each in contrasts))
    films = [(TASK.count(labels) @ TASK.certain)[TASK.spans[index]] for labels, _ in sites]
    offsets = calibration.common_offsets([each.offsets(slope) for each in contrasts], films)
    return calibration.scaling(TASK, index, RATES, [Judgement(Verdict.SUPPORTED)] * 2, slope, offsets)


@pytest.mark.parametrize("sureness", [0.01, 1, 6])
def test_calibration_finds_the_scale_whatever_each_sites_shares_and_scanner(sureness):
    random = np.random.default_rng(0)
    # Each scanner's shift follows its site's commonest class, which a fit over all the films would take for skill.
    sites = [
        site_scores(random, (900, 150, 30), sureness, [-2, -1]),
        site_scores(random, (150, 30, 900), sureness, [4, 5]),
        site_scores(random, (0, 0, 500), sureness, [9, 9]),
    ]
    model = network()
    model = Predictor(model.network, OperatingPoint(scalings=(fit(0, sites), fit(1, sites))))
    assert model.decision.scalings[0].slope * sureness == pytest.approx(1, rel=0.15)
    assert model.decision.scalings[1].slope * sureness == pytest.approx(1, rel=0.3)
    labels, scores = site_scores(random, (10_000 * RATES).astype(int), sureness, [0.8, 2.2])  # their weighted mean
    mended = model.calibrated(torch.tensor(scores)).numpy()
    assert (
        scored(labels, mended).tally().calibration_error
        < 0.02
        < 0.05
        < scored(labels, scores).tally().calibration_error
    )


def test_a_few_films_that_lie_apart_give_a_finite_slope():
    labels, scores = site_scores(np.random.default_rng(0), (5, 5, 0), 1, [0, 0])
    scores[:5] = log_softmax(scores[:5] + np.array([30, 0, 0]), axis=1)
    model = network()
    model = Predictor(
        model.network, OperatingPoint(scalings=(fit(0, [(labels, scores)]), Scaling(0, (0, 0), Verdict.NOT_LEARNT)))
    )
    healthy = model.calibrated(torch.tensor(scores))[:, 0].exp().numpy()
    assert 0.75 < healthy[:5].min() <= healthy[:5].max() < 0.99
    assert 0.01 < healthy[5:].min() <= healthy[5:].max() < 0.25


@pytest.mark.parametrize(
    ("skill", "sides", "least", "most"),
    [(0, (31, 7), 0, 0.05), (0, (200, 200), 0, 0.05), (3, (5, 5), 0.95, 1), (1, (60, 60), 0.95, 1)],
)
def test_the_best_of_ten_rounds_is_supported_by_skill_and_seldom_by_luck(skill, sides, least, most):
    random, kept = np.random.default_rng(0), []
    for _ in range(300):
        # One round's scores are much like another's.
        rounds = [0.8 * random.normal(size=size) + 0.6 * random.normal(size=(10, size)) for size in sides]
        best = max(exact_auroc(own + skill, rivals) for own, rivals in zip(*rounds))
        kept.append(not calibration.verdict_on(intervals.area_under_roc(best, *sides), looks=10).unsupported)
    assert least <= np.mean(kept) <= most


@pytest.mark.parametrize("sides", [[(5, 5)], [(5, 95)], [(40, 160)], [(5, 5)] * 3])
def test_luck_seldom_lets_any_of_14_noise_findings_be_called(sides):
    random = np.random.default_rng(0)
    interval = functools.cache(intervals.area_under_roc)

    def auroc():
        own = [interval(exact_auroc(random.normal(size=n), random.normal(size=m)), n, m) for n, m in sides]
        return intervals.weighted_mean(own, [1] * len(own))

    runs = [calibration.verdicts_on([auroc() for _ in range(14)]) for _ in range(400)]
    assert np.mean([not all(each.unsupported for each in run) for run in runs]) < 0.05


def test_real_findings_are_still_called_from_coarse_replies():
    called = verdicts.called([(200, 40)], np.sign(np.arange(14)), 10)
    assert called[:, 1:].mean() > 0.95 and not called[:, 0].any()


@pytest.mark.parametrize(
    ("earlier", "now", "stands"),
    [
        ((0.69, 20), (0.56, 20), False),  # luck, and then as many films that show nothing
        ((0.69, 20), (0.56, 60), False),
        ((0.95, 200), (0.56, 20), False),
        ((0.95, 200), (0.45, 5), False),
        ((0.95, 200), (0.72, 5), True),
        ((0.75, 200), (0.66, 15), True),
    ],
)
def test_new_evidence_withdraws_an_earlier_verdict_unless_it_says_far_less(earlier, now, stands):
    earlier, now = (intervals.area_under_roc(value, size, size) for value, size in (earlier, now))
    assert calibration.verdict_on(earlier) is Verdict.SUPPORTED and calibration.verdict_on(now).unsupported
    assert calibration.still_stands(Judgement(Verdict.SUPPORTED, earlier), now) == stands


@pytest.mark.parametrize("changes", [{}, {"factorised": False}, {"factorised": False, "hierarchy": "hierarchical"}])
def test_a_sick_film_is_not_called_healthy_because_the_sick_classes_cannot_be_told_apart(changes):
    model = network(**changes)
    model = Predictor(model.network, judged(Verdict.SUPPORTED, Verdict.UNSUPPORTED))
    scores = model.calibrated(torch.tensor([[0.5, 0.25, 0.25], [0.7, 0.01, 0.29], [0.3, 0.01, 0.69]]).log()).numpy()
    assert np.exp(scores[0]) == pytest.approx(RATES)
    either = "pneumonia or covid-19"
    assert list(map(model.calls.spoken, model.decide(scores))) == [either, "normal", either]
    # It keeps its ranking, so that more films can still confirm it.
    assert scored(np.array([1, 0, 2]), scores.astype(float)).tally().auroc[1] == 1
    assert [thresholded_classes(model.calls, rule) for rule in ("f1", 0.9, "none")] == [[], [2], []]
    (limit,) = describe_limits(TASK, model.decision)
    assert limit.startswith("The model can't tell pneumonia from covid-19") and either in limit


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"task": task_of_classes(["covid-19", "normal", "pneumonia", "tb"])},
        {"factorised": False, "hierarchy": "hierarchical"},
        {"factorised": False, "task": task_of_classes(["covid-19", "normal"])},
        {"factorised": False, "task": FINDINGS},
    ],
)
def test_adapting_starts_from_the_calibrated_model(changes):
    torch.manual_seed(0)
    model, hidden = network(**changes), torch.randn(6, 128)
    sides = [len(each.answers) for each in model.spec.task.questions]
    scalings = [
        Scaling(slope, tuple(torch.randn(size).tolist()), Verdict.SUPPORTED) for slope, size in zip((7, 0, 2), sides)
    ]
    model = Predictor(model.network, OperatingPoint(scalings=tuple(scalings)))
    expected = model.from_logits([stage.head.fc3(hidden) for stage in model.network.stages])
    layers, model = calibrated_layers(model), Predictor(model.network)
    found = model.from_logits([hidden.double() @ layer[:, :-1].T + layer[:, -1] for layer in layers])
    assert torch.allclose(found.float(), expected, atol=1e-4)


def test_the_calibration_of_format_1_is_platts_for_each_class():
    model, chances = network(factorised=False), np.array([[0.5, 0.3, 0.2], [0.05, 0.15, 0.8]])
    model = Predictor(model.network, OperatingPoint(calibration=((2, 1), (0.5, 0), (1, -1))))
    each = expit(logit(chances) * [2, 0.5, 1] + [1, 0, -1])
    assert model.from_logits([torch.tensor(chances).log()]).exp().numpy() == pytest.approx(
        each / each.sum(axis=1)[:, None]
    )


@given(st.integers(0, 1000), st.integers(5, 120))
def test_a_sites_own_threshold_has_the_best_f1(seed, count):
    films = sample(seed, count)
    truth, chances = films.with_label(2), np.exp(films.log_probabilities[:, 2])
    ppv, recall, _ = precision_recall_curve(truth, chances)
    best = np.max(2 * ppv * recall / np.maximum(ppv + recall, 1e-12))
    assert f1_score(truth, chances >= threshold_for_f1(ScoreHistograms.fine(films), 2)) == pytest.approx(best, abs=0.04)


def test_a_threshold_from_merged_bins_is_nearly_the_best_and_ignores_a_site_with_one_side():
    sites, new = [sample(seed, 400) for seed in range(3)], sample(9, 20_000)
    total = sum(ScoreHistograms.merged(site, 5, only=[2]).balanced().counts for site in sites)
    truth, chances = new.with_label(2), np.exp(new.log_probabilities[:, 2])
    ppv, recall, _ = precision_recall_curve(truth, chances)
    found = f1_score(truth, chances >= threshold_for_f1(ScoreHistograms(total), 2, prevalence=0.1))
    assert found > np.max(2 * ppv * recall / np.maximum(ppv + recall, 1e-12)) - 0.02
    one_sided = ScoreHistograms.merged(new[new.with_label(2)], 5, only=[2]).balanced()
    assert not one_sided.counts.any()
    assert threshold_for_f1(one_sided, 2) is None


@pytest.mark.parametrize(("hierarchy", "expected"), [("flat", [0, 0, 1, 0, 2]), ("hierarchical", [0, 1, 1, 0, 2])])
def test_the_threshold_alone_decides_among_the_sick(hierarchy, expected):
    model = network(hierarchy=hierarchy, factorised=False)
    scores = np.log([[0.6, 0.05, 0.35], [0.45, 0.3, 0.25], [0.1, 0.7, 0.2], [0.8, 0.1, 0.1], [0.1, 0.55, 0.35]])
    model = Predictor(model.network, OperatingPoint({"covid-19": 0.3}))
    assert model.decide(scores)[:, 0].tolist() == expected
    model = Predictor(model.network, OperatingPoint({"covid-19": 0.9}))
    assert model.decide(np.log([[0.05, 0.1, 0.85]])).tolist() == [[1]]


def record_of(**facts):
    decision = judged(Verdict.SUPPORTED, Verdict.SUPPORTED)
    return ModelRecord(**vars(SPEC), **vars(decision) | facts)


@pytest.mark.parametrize(
    ("text", "shares"),
    [
        ("normal=0.8,pneumonia=0.15,covid-19=0.05", [0.8, 0.15, 0.05]),
        (" Healthy = 80% , COVID=5 %,", [0.8, 0.15, 0.05]),
        ("normal=.33,pneumonia=.33,covid-19=.33", [1 / 3] * 3),
        ("0.1", [0.48, 0.42, 0.1]),
    ],
)
def test_a_film_without_evidence_gets_the_hospitals_own_shares(text, shares):
    model = network()
    model = SavedModel(model.network, decision=record_of())
    assert at_prevalence(model, parse_prevalence(text)).from_logits([torch.zeros(1, 3)]).exp()[
        0
    ].tolist() == pytest.approx(shares)
    assert model.from_logits([torch.zeros(1, 3)]).exp()[0].tolist() == pytest.approx(RATES)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("5", "between 0 and 1"),
        ("nan", "between 0 and 1"),
        ("0,05", "not a number"),
        ("covid=0,05", "not CLASS=SHARE"),
        ("flu=0.1", "not a class"),
        ("non-covid=0.9", "not a class"),
        ("covid=0.1,covid-19=0.2", "twice"),
        ("normal=0.7,pneumonia=0.3", "nothing for covid-19"),
        ("normal=0.5,pneumonia=0.3,covid=0.1", "add up to 0.9"),
    ],
)
def test_a_bad_prevalence_is_refused_by_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        at_prevalence(SavedModel(network().network, decision=record_of()), parse_prevalence(text))


def test_a_threshold_for_a_sensitivity_calls_the_same_films_at_another_prevalence():
    model, logits = network(), [torch.randn(500, 3, generator=torch.Generator().manual_seed(0)) * 3]
    adaptation = Adaptation(1, 1, 0, 0, intervals.Estimate(0, 0, 0), threshold_rule=0.95)
    record, called = record_of(thresholds={"sick": 0.7, "covid-19": 0.2}, adaptation=adaptation), []
    for prevalence in (None, 0.01):
        model = SavedModel(model.network, decision=record)
        model = at_prevalence(model, prevalence) if prevalence else model
        called.append((model.choose(model.from_logits(logits))[:, 0] == 2).tolist())
    assert called[0] == called[1]
    assert 50 < sum(called[0]) < 450
