"""Runs that go on from a model or from a finished run, and what a site lets each kind of job ask."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from cxrfed.client.refusal import Refuse
from cxrfed.common.config.settings import Simulation
from cxrfed.common.errors import InputError
from cxrfed.common.models.folder import load_model
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.protocol.messages import CountPatients, Describe, Evaluate, Study, Train
from cxrfed.common.protocol.vector import to_vector
from cxrfed.common.records.lineage import Ancestor, composed
from cxrfed.server.jobs import conclusion
from cxrfed.server.jobs.continuation import initial_model
from tests.released.archives import assert_holds
from tests.released.test_0_2_1 import archive, stored  # noqa: F401
from tests.support import TINY, command, metrics, rounds, simulate, weights
from tests.visits import Visit


def test_init_takes_the_models_weights_and_shape(tiny_run):
    settings = parse_settings(Simulation, [f"init={tiny_run / 'model'}"])
    model, earlier, _ = initial_model(settings)
    assert np.array_equal(to_vector(model), to_vector(load_model(tiny_run / "model")[0]))
    assert [(each.run, each.sites) for each in earlier] == [(metrics(tiny_run)["run"], ("east", "north", "west"))]
    with pytest.raises(InputError, match="side is 32, and these settings give 64"):
        initial_model(parse_settings(Simulation, [f"init={tiny_run / 'model'}", "model.side=64"]))
    with pytest.raises(InputError, match="holds no model"):
        parse_settings(Simulation, [f"init={tiny_run}"])


@pytest.mark.slow
def test_the_card_of_a_continued_model_adds_up_epsilon(sites, tmp_path):
    private = ("rounds=1", "privacy=dp", "privacy.steps=1", "sites=[north]")
    first = simulate(tmp_path / "first", *TINY, *private, "privacy.epsilon=60", data=sites)
    second = simulate(tmp_path / "second", *private, "privacy.epsilon=70", init=first / "model", data=sites)
    record = json.loads((second / "model/model.json").read_text())
    spent = sum(metrics(run)["privacy"]["epsilon"]["north"] for run in (first, second))
    assert record["privacy"]["epsilon"]["north"] == pytest.approx(spent) and record["privacy"]["delta"] == 2e-5
    assert f"| north | {spent:.2f} |" in (second / "model/MODEL_CARD.md").read_text()
    imbalance = (first / "tables/tripod.csv").read_text("utf-8").partition("Class imbalance")[2].partition("\n")[0]
    assert "class shares were added" in imbalance and "weighted" not in imbalance
    _, earlier, _ = initial_model(parse_settings(Simulation, [f"init={second / 'model'}"]))
    assert composed(1e-5, {"north": 1.0}, earlier)[1]["north"] == pytest.approx(spent + 1)
    with pytest.raises(InputError, match="cannot be extended"):
        simulate(first, "rounds=2", data=sites)


def test_a_run_without_privacy_leaves_its_sites_no_guarantee():
    open_run = Ancestor("a", "", "default", 1, {"east": {}}, ("east",))
    assert composed(1e-5, {"east": 1.0, "west": 2.0}, [open_run]) == (1e-5, {"east": None, "west": 2.0})
    assert composed(1e-5, {"west": 2.0}, [dataclasses.replace(open_run, adapted=True)])[1]["west"] is None


@pytest.mark.slow
@pytest.mark.parametrize("kept_state", [True, False])
def test_an_extension_that_dies_keeps_the_finished_run_and_resumes(
    kept_state, tiny_run, sites, external, tmp_path, monkeypatch
):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    if not kept_state:
        (run / "final-state.safetensors").unlink()

    def half_written(model, folder, facts):
        (folder / "model.safetensors").write_bytes(b"")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(conclusion, "save_model", half_written)
        simulate(run, "rounds=4", data=sites, external=external)
    assert metrics(run) == metrics(run / "earlier/rounds-3") == metrics(tiny_run)
    assert np.array_equal(weights(run / "earlier/rounds-3"), weights(tiny_run))
    refusal = command("flwr-server", "compare", run, tiny_run, "--out", tmp_path / "both.html", status=2)
    assert "is being extended" in refusal.stderr

    simulate(run, data=sites, external=external)
    assert rounds(run)[:3] == rounds(tiny_run) and metrics(run)["rounds"] == 4
    assert rounds(run)[3]["sites"] == ["east", "north"] and load_model(run / "model")
    with pytest.raises(InputError, match="holds a finished run"):
        simulate(run, "rounds=4", data=sites, external=external)


def test_tensorboard_reads_each_round_once(tiny_run):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reading.EventAccumulator(str(tiny_run / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2, 3]
    assert [event.value for event in events] == pytest.approx([line["train_loss"] for line in rounds(tiny_run)])


def test_a_job_may_ask_only_what_its_kind_needs(sites, tmp_path):
    visit = Visit(sites / "north", state=tmp_path)
    count, test = (dataclasses.replace(visit.plan, study=Study(job=job)) for job in ("count", "evaluate"))
    for request in (
        CountPatients(visit.plan),
        Evaluate(count, visit.weights, "test"),
        Evaluate(test, visit.weights, "val"),
        Train(test, visit.weights, 1, 1e-3),
    ):
        with pytest.raises(Refuse, match="no part of a job"):
            visit.answer(request)


def test_a_site_that_lost_its_records_still_tests_only_its_test_patients(sites, tmp_path):
    visit = Visit(sites / "north", state=tmp_path)

    def tested(*trained_at):
        study = Study(job="evaluate", earlier_runs=("20200101-000000-00000000",), trained_at=trained_at)
        return visit.answer(Evaluate(dataclasses.replace(visit.plan, study=study), visit.weights, "test")).tally.films

    assert (tested("north").sum(), tested("east").sum()) == (15, 75)


def test_a_count_covers_the_films_that_a_run_would(sites, tmp_path):
    site = shutil.copytree(sites / "north", tmp_path / "north")
    (site / "site.yaml").write_text("leave_out_bad_rows: true")
    film = site / "images/p00000.png"
    film.write_bytes(film.read_bytes()[:200])
    visit = Visit(site, state=tmp_path)
    counts = visit.answer(CountPatients(dataclasses.replace(visit.plan, study=Study(job="count"))))
    assert counts.patients[:3] == (24, 25, 25) == tuple(np.sum(visit.answer(Describe(visit.plan)).films, axis=0)[:3])


def test_compare_shows_what_differs_and_overwrites_no_other_file(tiny_run, teachers_run, tmp_path, open_page):
    other = shutil.copytree(teachers_run, tmp_path / "<i>b</i>".replace("/", ""))
    page = tmp_path / "both.html"
    for _ in range(2):
        command("flwr-server", "compare", tiny_run, other, "--out", page)
    text = open_page(page)
    assert "<i>b<i>" in text and "Settings that differ" in text
    assert "east (10 films against 15 films)" in text and "At abroad and north, the healthy against sick AUROC" in text
    assert "balanced accuracy over: normal; pneumonia or covid-19" in text
    assert (tmp_path / "both-tables/results.csv").exists() and (tmp_path / "both-figures/ranking.svg").exists()
    (tmp_path / "mine-tables").mkdir()
    (tmp_path / "mine-tables/runs.csv").touch()
    assert (
        "was kept"
        in command("flwr-server", "compare", tiny_run, other, "--out", tmp_path / "mine.html", status=2).stderr
    )
    assert f"{metrics(other)['test']['sites']['west']['balanced_accuracy']:.2f}" in text.partition("\nwest")[2]
    assert (
        "was kept"
        in command("flwr-server", "compare", tiny_run, other, "--out", other / "report.html", status=2).stderr
    )
    assert "no finished run" in command("flwr-server", "compare", tiny_run, tmp_path, "--out", page, status=2).stderr
    assert "given 1" in command("flwr-server", "compare", tiny_run, tiny_run, "--out", page, status=2).stderr


@pytest.mark.slow
def test_a_run_of_0_2_1_is_continued_extended_and_compared(stored, open_page):  # noqa: F811
    old, data = stored / "runs/flat", stored / "sites"
    new = simulate(stored / "new", "rounds=1", init=old / "model", data=data)
    record = load_model(new / "model")[1]
    assert record.factorised and [each.run for each in record.earlier] == [load_model(old / "model")[1].run]
    command("flwr-server", "compare", old, new, "--out", "both.html")
    assert "balanced accuracy" in open_page(stored / "both.html")
    simulated = stored / "runs/hierarchical"
    before = rounds(simulated)
    simulate(simulated, "rounds=2")
    assert_holds(rounds(simulated)[:-1], before)
    assert metrics(simulated)["extended_after"] == [1]
