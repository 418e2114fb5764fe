import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from scipy.optimize import brentq
from scipy.stats import kstest, norm

from cxrfed.client.answers import dp_handler, dp_scores
from cxrfed.client.answers.dp_handler import DPHandler
from cxrfed.client.answers.dp_small_groups import representative_films, usable_films
from cxrfed.client.answers.noise import add_noise
from cxrfed.client.config.policy import Policy
from cxrfed.client.config.site_file import read_site_file
from cxrfed.client.oversight.account import open_ledger, read_account
from cxrfed.client.oversight.ledger import Ledger, LedgerError, Release, spent
from cxrfed.client.refusal import Refuse
from cxrfed.client.state import StateFolder
from cxrfed.client.training.dp_sgd import clipped_sum, per_sample_gradients
from cxrfed.common.config.settings import Privacy, Simulation
from cxrfed.common.errors import InputError
from cxrfed.common.metrics.noisy import SIZE_SCALE
from cxrfed.common.models.decisions import class_scores, log_sums
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.predictor import Predictor
from cxrfed.common.models.probe import parameters_of
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.privacy import accounting
from cxrfed.common.protocol.messages import (
    BinScores,
    Calibrate,
    Code,
    Describe,
    DPGradientRequest,
    Evaluate,
    FeatureMeanRequest,
    PixelSumsRequest,
    Reply,
)
from cxrfed.common.protocol.noisy_sums import site_scales, strongest
from cxrfed.server.jobs.pretrained import starting_model
from cxrfed.server.strategies.dp import DPGradientDescent, DPState
from cxrfed.simulation.phantoms import PhantomSite, Scanner, write_federation, write_site
from cxrfed.simulation.sites import read_site
from tests.support import ROOT, TINY, command, metrics, rounds, save_film, simulate, weights
from tests.visits import WITH_FINDINGS, Visit, write_findings

POOLED = "recipe.within_site=false"
# So little noise that a handful of patients shows through it.
FAINT = ("privacy=dp", "privacy.epsilon=100")
LAX = Policy(max_run_epsilon=100)


@pytest.fixture
def site(tmp_path):
    return write_site(tmp_path / "site", PhantomSite((5, 5, 5)))


def refusal(visit, request=None):
    with pytest.raises(Refuse) as caught:
        visit.answer(request or Describe(visit.plan))
    return caught.value.code


def step(visit, number, seed=0):
    random, width = np.random.default_rng(seed), visit.model.stages[0].width
    task = visit.plan.model.task
    heavy = () if visit.plan.recipe.within_site else (50.0,) * len(task.labels)
    probe = random.normal(size=(len(task.classes), width))
    return DPGradientRequest(visit.plan, visit.weights, number, probe, np.eye(width)[0], heavy)


def handler(visit, site, folder, policy=None):
    films = read_site(site, Simulation(), visit.plan.model).by_split()
    ledger = Ledger(folder.with_suffix(".ledger"))
    ledger.create()
    return DPHandler("site", visit.plan, films, policy or Policy(min_patients=1), ledger, folder), ledger


@pytest.mark.parametrize("epsilon", [1, 3, 8])
def test_epsilon_agrees_with_the_exact_gaussian_formula(epsilon):
    """Balle and Wang's. Rényi accounting is an upper bound on it, and a close one."""
    plan = accounting.schedule(Privacy("dp", epsilon), 8)
    test = [plan.counts, plan.scores, plan.blanked_scores]
    for split in ([plan.counts, plan.direction, *plan.steps], [plan.validation], test):
        mu = np.sqrt(sum(each.noise_multiplier**-2 for each in split))
        exact = brentq(
            lambda e, mu=mu: norm.cdf(mu / 2 - e / mu) - np.exp(e) * norm.cdf(-mu / 2 - e / mu) - 1e-5, 0, 20
        )
        assert 0.9 * epsilon < exact <= epsilon


def test_epsilon_with_sampling_agrees_with_numerical_composition():
    plan, other = accounting.schedule(Privacy("dp", 3, train="all"), 4), PRVAccountant()
    for each in (plan.counts, plan.direction, *plan.steps):
        other.step(noise_multiplier=each.noise_multiplier, sample_rate=each.sample_rate)
    assert 2.6 < other.get_epsilon(1e-5) <= 3


@given(st.lists(st.integers(0, 6), max_size=30), st.integers(1, 9))
def test_patients_are_clipped_whole_however_batches_fall(patients, batch):
    patients, rows = np.array(patients, int), torch.randn(len(patients), 4, generator=torch.manual_seed(0))
    means = [rows[patients == each].mean(dim=0).numpy() for each in set(patients)]
    expected = sum((mean / max(1, np.linalg.norm(mean)) for mean in means), np.zeros(4))
    assert np.allclose(clipped_sum(patients, lambda at: rows[at], 4, batch), expected, atol=1e-5)


@pytest.mark.parametrize("scope", ["head", "last_blocks", "all"])
def test_a_patient_with_fifty_films_moves_the_sum_by_at_most_the_bound(site, scope):
    visit = Visit(site, "privacy=dp", POOLED, f"privacy.train={scope}")

    def total():
        return handler(visit, site, site.parent / "run")[0].gradient_sum(step(visit, 39), visit.model, 1)

    before = total()
    with (site / "labels.csv").open("a") as sheet:
        for seed in range(50):
            sheet.write(f"{save_film(site / f'{seed}.png', seed).name},covid,frequent,train\n")
    assert 0.5 < np.linalg.norm(total() - before) <= 1 + 1e-4


@pytest.mark.parametrize("word", [POOLED, "recipe.within_site=true"])
def test_a_patient_with_every_finding_moves_the_sum_by_at_most_the_bound(tmp_path, monkeypatch, word):
    monkeypatch.setattr(dp_scores, "add_noise", lambda total, deviation: total)
    marks = np.repeat([[0, 0, -1], [1, 1, 0], [0, 1, 1], [1, 1, 1]], [6, 6, 6, 10], axis=0)
    totals, counts = [], None
    for end in (18, 28):
        site = write_findings(tmp_path / str(end), marks[:end], np.minimum(np.arange(28), 18))
        visit = Visit(site, *FAINT, WITH_FINDINGS, word)
        client = handler(visit, site, tmp_path / f"run{end}")[0]
        # The noisy counts are a release of their own, which the gradient may depend on.
        counts = client._description = counts or client._description
        totals.append(client.gradient_sum(step(visit, 0), visit.model, 1))
    assert 0.5 < np.linalg.norm(totals[1] - totals[0]) <= 1 + 1e-4


def test_a_finding_whose_noisy_count_is_under_the_floor_is_not_trained(tmp_path, monkeypatch):
    monkeypatch.setattr(dp_scores, "add_noise", lambda total, deviation: total)
    site = write_findings(tmp_path / "site", np.repeat([[0, 0, -1], [1, 0, -1], [1, 1, -1]], [8, 4, 4], axis=0))
    for floor, films, rows in ((4, (8, 8, 12, 4, 0, 0), 4), (5, (8, 8, 12, 0, 0, 0), 2)):
        visit = Visit(site, *FAINT, WITH_FINDINGS, policy=replace(LAX, min_patients=floor))
        assert visit.answer(Describe(visit.plan)).films[0] == films
        sent = visit.answer(step(visit, floor)).vector.reshape(6, -1)
        assert np.flatnonzero(sent.any(axis=1)).tolist() == list(range(rows))
    # The second client, whose policy is stricter, found the counts already paid for.
    assert [release.kind for release in visit.ledger.read().releases].count("Describe") == 2


@pytest.mark.parametrize("model", ["test_efficientnet", "test_resnet"])
def test_film_gradients_are_those_of_each_film_alone(model):
    stage = starting_model(parse_settings(Simulation, [*TINY, f"model={model}"])).stages[0]
    layers, films = stage.private_layers("all"), torch.rand(3, 1, 32, 32)
    with per_sample_gradients(stage, layers) as gradients:
        rows = gradients(stage.features(films).square().sum(dim=1))
    for row, film in zip(rows, films):
        alone = torch.autograd.grad(stage.features(film[None]).square().sum(), parameters_of(layers))
        assert torch.allclose(row, torch.cat([each.reshape(-1) for each in alone]), atol=1e-4 * row.abs().max())


def test_noise_is_gaussian_and_ignores_every_seed():
    def draw():
        torch.manual_seed(0)
        np.random.seed(0)
        return add_noise(np.zeros(20_000), 3)

    assert kstest(draw() / 3, "norm").statistic < 0.025
    assert abs(np.corrcoef(draw(), draw())[0, 1]) < 0.05


def test_real_replies_carry_the_noise_that_the_ledger_charges(sites, tmp_path):
    """Two clients answer alike but for their noise. A tenth too little of it would fail here."""
    visit = Visit(sites / "north", *FAINT, "privacy.train=all", "privacy.sample_rate=1", policy=LAX, state=tmp_path)
    (one, ledger), (other, _) = (handler(visit, sites / "north", tmp_path / name) for name in "ab")
    # Given the same noisy counts, both take the same gradient.
    other._description = one._description
    scales = site_scales(strongest(np.array(one._description.weights), 4))

    def charged():
        return ledger.read().releases[-1].noise_multiplier

    def orient(seed):
        request = FeatureMeanRequest(visit.plan, replace(visit.weights, vector=visit.weights.vector + seed))
        return one.orient(request, visit.model).vector - other.orient(request, visit.model).vector

    def gradient(number):
        return one.step(step(visit, number), visit.model).vector - other.step(step(visit, number), visit.model).vector

    for client in (one, other):
        client._budget._check_room = lambda releases: None
    assert np.std([orient(seed) for seed in range(8)]) / 2**0.5 == pytest.approx(charged(), rel=0.08)
    rows = np.array([gradient(number).reshape(3, -1) for number in range(8)]) / scales[[0, 2, 3], None]
    assert rows.std(axis=(0, 2)) / 2**0.5 == pytest.approx([charged()] * 3, rel=0.08)
    assert gradient(39)[rows[0].size :].std() / scales[4] / 2**0.5 == pytest.approx(charged(), rel=0.02)


def test_real_counts_and_scores_carry_the_noise_that_the_ledger_charges(sites, tmp_path, monkeypatch):
    visit = Visit(sites / "north", "privacy=dp", "privacy.epsilon=30", policy=LAX, state=tmp_path)
    client, ledger = handler(visit, sites / "north", tmp_path / "run")
    # Every label shows in a split this large, so no count is cut off.
    client._films.splits["test"] = client._films.splits["val"] = client._training
    scores = dp_handler.score(Predictor(visit.model), client._training)
    monkeypatch.setattr(dp_handler, "score", lambda *_, **__: scores)
    computes, pay = [], client._budget.pay
    monkeypatch.setattr(client._budget, "pay", lambda *parts: computes.append(parts[-1]) or pay(*parts))

    def repeated(which=-1):
        return [computes[which]() for _ in range(400)], ledger.read().releases[which].noise_multiplier

    def spread(values):
        return np.var(values, axis=0, ddof=1).mean() ** 0.5

    client.describe(Describe(visit.plan))
    assert [release.split for release in ledger.read().releases] == ["train", "test"]
    for replies, charged in map(repeated, (0, 1)):
        assert spread([reply.patients[:3] for reply in replies]) == pytest.approx(charged, rel=0.12)
    for split, blank in (("val", False), ("test", False), ("test", True)):
        client.evaluate(Evaluate(visit.plan, visit.weights, split, blank), visit.model)
        replies, charged = repeated()
        tallies = [reply.tally for reply in replies]
        first = tallies[0]
        measured = [spread([tally.patients[:3] for tally in tallies])]
        if first.confusion_deviation:
            measured.append(spread([tally.confusion[:3] for tally in tallies]))
            assert measured[-1] == pytest.approx(first.confusion_deviation, rel=0.12)
        for place in np.flatnonzero(first.lead_deviations):
            measured.append(spread([[tally.leads[place], tally.sizes[place] * SIZE_SCALE] for tally in tallies]))
            assert measured[-1] == pytest.approx(first.lead_deviations[place], rel=0.12)
        # Gaussian releases compose by adding their inverse variances.
        assert np.sum(np.power(measured, -2.0)) ** -0.5 == pytest.approx(charged, rel=0.08)


def test_patients_are_sampled_at_the_rate_that_the_ledger_charges(sites, tmp_path, monkeypatch):
    visit = Visit(sites / "north", "privacy=dp", POOLED, "privacy.train=last_blocks", state=tmp_path)
    client, ledger = handler(visit, sites / "north", tmp_path / "run")
    everyone, seen = np.unique(client._training.patients), []

    def note(patients, of_films, width, batch):
        seen.append(np.isin(everyone, patients))
        return np.zeros(width)

    monkeypatch.setattr(dp_handler, "clipped_sum", note)
    for number in range(40):
        client.step(step(visit, number), visit.model)
    rates = [release.sample_rate for release in ledger.read().releases]
    assert (rates[:20], rates[20:]) == ([1] * 20, [0.25] * 20)
    assert np.mean(seen[:20]) == 1
    assert np.mean(seen[20:]) == pytest.approx(0.25, abs=0.06)
    # Poisson sampling: neither the same patients each time, nor the same number of them.
    assert len({row.tobytes() for row in seen[20:]}) == 20 and np.sum(seen[20:], axis=1).std() > 1


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 12)), max_size=40), st.integers(1, 6))
def test_setting_patients_aside_leaves_no_small_group(films, floor):
    labels, patients = np.array(films, int).reshape(-1, 2).T
    chosen, usable = (each(labels[:, None], patients, floor - 1) for each in (representative_films, usable_films))
    assert len(set(patients[chosen])) == len(chosen) >= len(set(patients)) - 3 * (floor - 1)
    for kept in (chosen, usable):
        assert len(set(zip(patients[kept], labels[kept]))) == len(set(patients[kept]))
        for label in set(labels[kept]):
            assert len(set(patients[kept][labels[kept] == label])) <= len(set(patients[labels == label])) - floor + 1


def test_groups_under_the_floor_add_nothing_and_no_refusal_shows_it(site, tmp_path, monkeypatch):
    for module in (dp_handler, dp_scores):
        monkeypatch.setattr(module, "add_noise", lambda total, deviation: total.astype(np.float32))
    visit = Visit(site, *FAINT, POOLED, policy=replace(LAX, min_patients=6))
    description = visit.answer(Describe(visit.plan))
    assert not description.trains and not np.any(description.films) and not any(description.patients)
    for request in (FeatureMeanRequest(visit.plan, visit.weights), step(visit, 0)):
        assert not visit.answer(request).vector.any()
    tally = visit.answer(Evaluate(visit.plan, visit.weights, "test")).tally
    assert not (tally.patients.any() or tally.confusion.any() or tally.sizes.any())
    open_visit = Visit(site, *FAINT, POOLED, policy=replace(LAX, min_patients=1), run=1)
    assert open_visit.answer(step(open_visit, 0)).vector.any()


@pytest.mark.parametrize("hierarchy", ["flat", "hierarchical"])
def test_a_site_contributes_only_the_contrasts_that_it_holds(sites, tmp_path, monkeypatch, hierarchy):
    monkeypatch.setattr(dp_scores, "add_noise", lambda total, deviation: total)
    trained = {}
    for name in ("east", "north", "west"):
        visit = Visit(sites / name, *FAINT, f"hierarchy={hierarchy}", policy=LAX, state=tmp_path)
        trained[name] = visit.answer(step(visit, 0)).vector.reshape(3, -1).any(axis=1).tolist()
        exact = handler(visit, sites / name, tmp_path / f"{name}-again")[0].gradient_sum(step(visit, 0), visit.model, 1)
        assert exact.reshape(3, -1).any(axis=1).tolist() == trained[name]
    assert trained == {"east": [True, False, False], "north": [True] * 3, "west": [False] * 3}
    assert [release.kind for release in visit.ledger.read().releases] == ["Describe"] * 2


@pytest.mark.parametrize(
    ("hierarchy", "labels", "rows"),
    [
        ("flat", "{normal: non-covid, pneumonia: non-covid}", [True, True, True]),
        ("hierarchical", "{normal: non-covid, pneumonia: non-covid}", [False, True, True]),
        ("flat", "{pneumonia: non-normal, covid-19: non-normal}", [True, False, False]),
    ],
)
def test_coarse_labels_train_what_they_can(sites, tmp_path, monkeypatch, hierarchy, labels, rows):
    monkeypatch.setattr(dp_scores, "add_noise", lambda total, deviation: total)
    site = shutil.copytree(sites / "north", tmp_path / "north")
    (site / "site.yaml").write_text(f"labels: {labels}")
    visit = Visit(site, *FAINT, f"hierarchy={hierarchy}")
    exact = handler(visit, site, tmp_path / "run")[0].gradient_sum(step(visit, 0), visit.model, 1)
    assert exact.reshape(3, -1).any(axis=1).tolist() == rows


@pytest.mark.parametrize("word", ["hierarchy=flat", "hierarchy=hierarchical", "classes=[sick,normal]"])
def test_the_head_gives_the_probes_answers(site, word):
    settings, visit = parse_settings(Simulation, [*TINY, "privacy=dp", word]), Visit(site, "privacy=dp", word)
    model, films, task = visit.model, torch.rand(4, 1, 32, 32), settings.task
    width = model.stages[0].width
    probe = np.random.default_rng(0).normal(size=(len(task.classes), width))
    with torch.no_grad():
        features = model.stages[0].features(films).numpy()
        length = np.linalg.norm(features, axis=1).mean(keepdims=True)
        state = DPState(visit.weights.vector, np.zeros(width), length, probe, probe, probe)
        DPGradientDescent(settings).final_weights(SimpleNamespace(model=model, plan=visit.plan), state)
        answers = log_sums(class_scores(model.spec, [stage(films) for stage in model.stages]), task.sides).numpy()
    # An answer that is no class has a logit of 0.
    logits = features @ probe.T / length @ (np.array(task.classes)[:, None] == task.answers)
    for span in task.spans:
        assert np.allclose(np.diff(answers[:, span]), np.diff(logits[:, span]), atol=1e-3)


@pytest.mark.parametrize(
    "words",
    [[POOLED], ["hierarchy=hierarchical", "privacy.train=all", "secure_aggregation=true"], ["classes=[normal,sick]"]],
)
def test_a_private_run(tmp_path, open_page, words):
    data = write_federation(tmp_path / "data", dict.fromkeys(("a", "b", "c"), PhantomSite((40, 40, 40))))
    if "classes" in words[0]:
        for name in "abc":
            (data / name / "site.yaml").write_text("labels: {pneumonia: sick, covid-19: sick}")
    words = [*TINY, *FAINT, "rounds=1", "privacy.steps=2", *words]
    one = simulate(tmp_path / "one", *words, data=data)
    stated = metrics(one)["privacy"]["epsilon"]
    assert all(99.5 < stated[name] <= 100 for name in "abc")
    assert rounds(one)[-1]["sites"] == ["a", "b", "c"]
    if POOLED in words:
        assert not np.array_equal(weights(one), weights(simulate(tmp_path / "other", *words, data=data)))
        assert "ε for each patient" in open_page(one / "report.html")
    model, record = load_model(one / "model")
    assert record.privacy.epsilon == stated
    start = starting_model(parse_settings(Simulation, words)).stages[0].backbone
    for stage in model.stages:
        assert all(map(torch.equal, stage.backbone.buffers(), start.buffers()))
        assert torch.equal(stage.backbone.conv_stem.weight, start.conv_stem.weight) == (
            "privacy.train=all" not in words
        )


@pytest.mark.slow
def test_private_training_learns_the_disease_and_not_the_scanner(tmp_path):
    """Most of one site is sick and most of the other healthy."""
    data = write_federation(
        tmp_path / "data",
        {
            "sick": PhantomSite((30, 80, 80), Scanner(0.85, 0.5, 0.02, marker=0)),
            "well": PhantomSite((130, 25, 25), Scanner(1.2, 0.9, 0.01, marker=1)),
        },
    )
    for site in data.iterdir():
        (site / "site.yaml").write_text("policy: {min_patients: 1}")  # so that its few test patients all count
    run = simulate(tmp_path / "run", "model.side=64", "privacy=dp", "privacy.epsilon=30", "rounds=3", data=data)
    assert metrics(run)["test"]["within"]["healthy_against_sick"]["value"] > 0.75
    assert metrics(run)["test"]["all"]["balanced_accuracy"] > 0.7


def test_epsilon_without_dp_is_an_error_not_a_promise():
    with pytest.raises(InputError, match="go together"):
        parse_settings(Simulation, ["privacy.epsilon=3"])


def test_a_private_run_sends_nothing_exact(site):
    visit = Visit(site, "privacy=dp")
    for request in (
        visit.training(),
        PixelSumsRequest(visit.plan),
        Evaluate(visit.plan, visit.weights, "train"),
        Calibrate(visit.plan, visit.weights, "val"),
        BinScores(visit.plan, visit.weights, "test"),
        step(visit, 40),
    ):
        assert refusal(visit, request) is Code.BAD_REQUEST
    assert visit.ledger.read().releases == []


def test_patients_must_be_known(tmp_path):
    for seed in range(6):
        save_film(tmp_path / f"site/normal/{seed}.png", seed)
    assert refusal(Visit(tmp_path / "site", "privacy=dp")) is Code.NO_PATIENT_IDS
    (tmp_path / "site/site.yaml").write_text("{one_film_per_patient: true, policy: {min_patients: 1}}")
    visit = Visit(tmp_path / "site", "privacy=dp")
    assert visit.answer(Describe(visit.plan)).trains


def test_a_repeated_request_gets_the_same_reply_and_a_changed_one_pays_again(site):
    first, restarted = Visit(site, "privacy=dp", POOLED), Visit(site, "privacy=dp", POOLED)
    reply = first.answer(step(first, 1))
    assert np.array_equal(restarted.answer(step(first, 1)).vector, reply.vector)
    assert len(first.ledger.read().releases) == 1
    shutil.rmtree(next(site.parent.glob("site-*/replies")))
    assert not np.array_equal(restarted.answer(step(first, 1)).vector, reply.vector)
    assert len(first.ledger.read().releases) == 2


def test_policies_that_demand_privacy(site):
    assert refusal(Visit(site, policy=Policy(require_dp=True))) is Code.NEEDS_DP
    assert refusal(Visit(site, policy=Policy(require_secure_aggregation=True))) is Code.NEEDS_SECURE_SUM
    limited = Policy(epsilon_limit=8, ledger="named")
    assert refusal(Visit(site, policy=limited)) is Code.NEEDS_DP
    visit = Visit(site, "privacy=dp", policy=limited)
    visit.answer(Describe(visit.plan))
    assert refusal(Visit(site, "privacy=dp", policy=limited, run=1)) is Code.OVER_LIMIT
    assert len(visit.ledger.read().releases) == 2


def test_repeated_work_cannot_take_a_run_past_its_own_epsilon(site):
    visit = Visit(site, "privacy=dp", POOLED, "rounds=1", policy=Policy(require_dp=True, min_patients=1))
    visit.answer(step(visit, 0))
    assert refusal(visit, step(visit, 0, seed=1)) is Code.RUN_SPENT
    for seed in range(4):
        visit.answer(step(visit, 4, seed))
    assert refusal(visit, step(visit, 4, seed=5)) is Code.RUN_SPENT
    visit.answer(FeatureMeanRequest(visit.plan, visit.weights))
    assert (
        refusal(visit, FeatureMeanRequest(visit.plan, replace(visit.weights, vector=visit.weights.vector + 1)))
        is Code.RUN_SPENT
    )
    visit.answer(Evaluate(visit.plan, visit.weights, "val"))
    assert refusal(visit, Evaluate(visit.plan, visit.weights, "val", blank_lungs=True)) is Code.RUN_SPENT
    assert refusal(Visit(site, "privacy=dp", "privacy.epsilon=10", POOLED, "rounds=1")) is Code.BAD_REQUEST
    assert 7.9 < spent(visit.ledger.read().releases, 1e-5) <= 8


def test_a_runs_epsilon_is_capped_at_the_sites_own_delta(site):
    strict = Policy(require_dp=True)
    for words in (["privacy.epsilon=100"], ["privacy.epsilon=10.1"], ["privacy.epsilon=10", "privacy.delta=1e-3"]):
        assert refusal(Visit(site, "privacy=dp", *words, policy=strict)) is Code.POLICY_EPSILON
    for run, (epsilon, policy) in enumerate([(10, strict), (20, replace(strict, max_run_epsilon=20))]):
        visit = Visit(site, "privacy=dp", f"privacy.epsilon={epsilon}", policy=policy, run=run)
        visit.answer(Describe(visit.plan))
    assert len(visit.ledger.read().releases) == 4


def test_a_ledger_of_0_2_1_opens_whole_and_leaves_its_run_room_to_finish(tmp_path):
    """That release wrote it, for a run at ε = 8 that was stopped after the first of its two rounds of two steps."""
    ledger = Ledger(shutil.copy(Path(__file__).with_name("ledger-0.2.1.json"), tmp_path / "ledger.json"))
    earlier = ledger.read().releases
    assert [release.kind for release in earlier] == ["Describe", "Orient", "Step", "Step"]
    for mechanism in accounting.schedule(Privacy("dp", 8, steps=2), 2).steps[2:]:
        ledger.record(replace(earlier[-1], noise_multiplier=mechanism.noise_multiplier))
    assert ledger.read().releases[:4] == earlier
    assert 7.8 < spent(ledger.read().releases, 1e-5) <= 8


def release(run="a", split="train", division="x", noise=2.0):
    return Release("", run, "site", "DPGradientRequest", split, division, noise)


def test_splits_share_a_budget_and_everything_else_adds_up():
    one, two = spent([release()], 1e-5), spent([release()] * 2, 1e-5)
    assert one == spent([release(), release(split="test")], 1e-5) < two
    assert spent([release(), release(run="b", split="test")], 1e-5) == two
    assert spent([release(), release(split="test", division="moved")], 1e-5) == two
    assert spent([release(), release(noise=None)], 1e-5) == np.inf


def test_concurrent_clients_cannot_pass_the_limit_together(tmp_path):
    limit = spent([release()] * 10, 1e-5) + 0.01
    Ledger(tmp_path / "ledger").create()

    def spend(run):
        try:
            Ledger(tmp_path / "ledger", limit).record(release(run=str(run)))
        except Refuse:
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(spend, range(24))) == len(Ledger(tmp_path / "ledger").read().releases) == 10


def test_the_ledger_never_resets(site, tmp_path):
    state, other_state = StateFolder(tmp_path / "state"), StateFolder(tmp_path / "other")
    open_ledger(site, Policy(), state).record(release())
    (site / "site.yaml").write_text("policy: {epsilon_limit: 10}")
    with pytest.raises(InputError, match="needs `ledger:`"):
        read_site_file(site)
    (site / "site.yaml").write_text("policy: {epsilon_limit: 10, ledger: ../named.json}")
    policy = read_site_file(site).policy
    with pytest.raises(LedgerError, match="missing"):
        open_ledger(site, policy, state)
    read_account(site, state, create=True)
    with pytest.raises(InputError, match="exists"):
        read_account(site, state, create=True)
    assert open_ledger(site, policy, other_state).read().releases == [release()]
    shown = json.loads(command("flwr-client", "ledger", "--state", other_state.folder, "--json").stdout)
    assert (shown["epsilon"], shown["delta"], shown["limit"]) == (spent([release()], 1e-5), 1e-5, 10)

    named = tmp_path / "named.json"
    for content in ("", named.read_text()[:-30], json.dumps(json.loads(named.read_text()) | {"releases": []})):
        named.write_text(content)
        with pytest.raises(LedgerError, match="backup"):
            open_ledger(site, policy, state)
        assert named.read_text() == content
    state.ledger.unlink()
    with pytest.raises(LedgerError):
        open_ledger(site, Policy(), state)


def test_a_ledger_named_later_takes_over_what_was_spent(site, tmp_path):
    state = StateFolder(tmp_path / "state")
    open_ledger(site, Policy(), state).record(release())
    (site / "site.yaml").write_text("policy: {ledger: ../named.json}")
    read_account(site, StateFolder(tmp_path / "another"), create=True)
    for _ in range(2):
        assert open_ledger(site, read_site_file(site).policy, state).read().releases == [release()]


@pytest.mark.parametrize("secure", ["true", "false"])
def test_a_private_run_of_sites_under_the_floor_ends_and_says_that_nothing_can_be_learnt(tmp_path, secure, monkeypatch):
    monkeypatch.setattr(dp_scores, "add_noise", lambda total, deviation: total)
    data = write_federation(tmp_path / "data", dict.fromkeys("abc", PhantomSite((4, 4, 4))))
    with pytest.raises(InputError, match=r"(?s)Nothing can be learnt.*Raise privacy.epsilon"):
        simulate(tmp_path / "run", *TINY, "privacy=dp", "rounds=1", f"secure_aggregation={secure}", data=data)
    assert not rounds(tmp_path / "run") and not (tmp_path / "run/model").exists()


def test_every_test_that_the_security_page_names_exists():
    page = (ROOT / "docs/security.md").read_text("utf-8")
    written = {
        name for file in ROOT.glob("tests/**/*.py") for name in re.findall(r"def (test_\w+)", file.read_text("utf-8"))
    }
    named = set(re.findall(r"`(test_\w+)`", page))
    assert len(named) > 40 and named <= written, named - written
    for kind in get_args(Reply):
        assert kind.__name__ in page
