"""What a hospital does with a finished model."""

import csv
import json
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import cxrfed
from cxrfed.client.hospital import Hospital
from cxrfed.client.images.decode import prepare
from cxrfed.client.images.demographics import age_between, read_age
from cxrfed.client.inference.adapt import adapt
from cxrfed.client.inference.evaluate import evaluate_site, ppv_at
from cxrfed.client.inference.heatmaps import grad_cam, on_film
from cxrfed.client.inference.loading import open_model
from cxrfed.client.inference.predict import predict
from cxrfed.client.state import StateFolder
from cxrfed.common.config.settings import ModelSpec, Preprocessing
from cxrfed.common.intervals import Estimate
from cxrfed.common.models.folder import load_model, save_model
from cxrfed.common.models.network import Classifier
from cxrfed.common.models.predictor import Predictor
from cxrfed.simulation.phantoms import PhantomSite, Scanner, draw, write_site
from tests.client.fitted import fitted_model
from tests.support import TINY, command, film, metrics, save_film, simulate

ONLY = np.eye(3, dtype=bool)  # each class by itself


def test_unfamiliar_pictures_keep_their_prediction_and_get_a_warning(learnt_run, tmp_path):
    pictures = {
        "inverted": 255 - film(1),
        "turned": np.rot90(film(2)),
        "noise": np.random.default_rng(0).integers(0, 255, (99, 99), "u1"),
    }
    pictures |= {f"photograph{number}": photo for number, photo in enumerate(load_sample_images().images)}
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    real = [save_film(tmp_path / f"real/{seed}.png", seed, seed % 3) for seed in range(12)]
    model = cxrfed.load_model(learnt_run / "model")
    strange = model.predict(tmp_path / f"{name}.png" for name in pictures)
    assert all(row.prediction and "unlike the training films" in row.warning for row in strange)
    assert "inverted" in strange[0].warning
    assert [(row.prediction, row.warning) for row in model.predict(real)] == [(name, "") for name in model.classes] * 4


def test_heatmaps_find_the_lesion(learnt_run):
    model, heats = open_model(learnt_run / "model", "cpu"), []
    preprocessing = model.spec.preprocessing
    for seed in range(12):
        pixels, lesion = draw(1, Scanner(), np.random.default_rng(seed))
        # Not square, so that a swapped or stretched axis would show.
        grey, lesion = Image.fromarray(pixels).resize((300, 200)), np.array(Image.fromarray(lesion).resize((300, 200)))
        heat = on_film(grad_cam(model, prepare(grey, preprocessing), ONLY[1]), grey, preprocessing)
        heats.append([heat[lesion].mean(), heat[lesion[:, ::-1]].mean(), heat.mean()])
    on_lesion, other_lung, anywhere = np.transpose(heats)
    assert (on_lesion > np.maximum(other_lung, 2 * anywhere)).sum() >= 11
    assert on_lesion.mean() > max(0.6, 2.5 * other_lung.mean(), 4 * anywhere.mean())


@pytest.mark.parametrize("backbone", ["resnet18", "mobilenetv2_100", "legacy_xception", "swin_tiny_patch4_window7_224"])
def test_other_backbones_have_heatmaps_of_16_pixels_a_cell(backbone):
    torch.manual_seed(0)
    model = Classifier(ModelSpec(backbone, preprocessing=Preprocessing(128)))
    maps = np.array([[grad_cam(Predictor(model), film(seed), classes) for classes in ONLY] for seed in (0, 1)])
    assert maps.shape == (2, 3, 8, 8)
    # An untrained network knows no lesion, but it has evidence for some class, which follows the film and the class.
    assert maps.std(axis=(2, 3)).max(axis=1).min() > 0.05
    assert min(np.ptp(maps, axis=0).max(), np.ptp(maps, axis=1).max()) > 0.1


def test_heatmaps_line_up_with_the_uncropped_film():
    evidence = np.zeros((10, 10), "f4")
    evidence[1, 7] = 1
    heat = on_film(evidence, Image.new("L", (1000, 500)), Preprocessing(100, crop=0.1, margin=10))
    assert np.unravel_index(heat.argmax(), heat.shape) == pytest.approx(
        (500 * (0.18 + 0.64 * 0.15), 1000 * (0.18 + 0.64 * 0.75)), abs=2
    )
    assert not heat[:89].any()


def test_heatmap_files_mirror_the_films(tiny_run, tmp_path):
    for name in ("a/x.png", "b/x.png"):
        save_film(tmp_path / "films" / name, len(name))
    command(
        "flwr-client", "predict", tiny_run / "model", "films/a", "films/b/x.png", "--heatmaps", "maps", cwd=tmp_path
    )
    assert [Image.open(tmp_path / "maps" / name).size for name in ("a/x.png.png", "b/x.png.png")] == [(128, 128)] * 2


@pytest.fixture(scope="module")
def unshrunk_run(teachers, tmp_path_factory):
    """Calibration would leave a model this poor with the same answer for every film."""
    return simulate(tmp_path_factory.mktemp("unshrunk") / "run", *TINY, "rounds=1", "calibrate=false", data=teachers)


def test_a_stated_sensitivity_is_stored_and_used_everywhere(tmp_path):
    site = write_site(tmp_path / "north", PhantomSite((25, 25, 150)))
    words = ["rounds=1", "recipe=fedavg", "recipe.learning_rate=1e-6", "threshold=0.5"]
    run = simulate(tmp_path / "run", *words, init=fitted_model(tmp_path / "start"), data=site)
    record = load_model(run / "model")[1]
    assert list(record.thresholds) == ["sick", "covid-19"]
    assert metrics(run)["thresholds"] == record.thresholds
    # Of 30 patients, 12 may lie at or under the two cuts. Each cut is blurred over 5 of them.
    assert (
        20 / 30
        <= evaluate_site(open_model(run / "model", "cpu"), Hospital(StateFolder(None), site), "val")
        .metrics()
        .sensitivity(2)
        .value
        < 1
    )
    rows, (sick, covid) = cxrfed.load_model(run / "model").predict(site), record.thresholds.values()
    for row in rows:
        is_sick = 1 - row.probabilities["normal"] >= sick
        assert (
            row.prediction
            == ("normal", "pneumonia", "covid-19")[is_sick * (1 + (row.probabilities["covid-19"] >= covid))]
        )
    assert {"normal", "covid-19"} <= {row.prediction for row in rows}


@pytest.mark.parametrize(("rule", "cause"), [(0.95, "needs 282 validation patients"), (1, "no number of patients")])
def test_a_sensitivity_that_the_films_cannot_support_sets_no_threshold(sites, tmp_path, rule, cause):
    words = ["rounds=1", f"threshold={rule}", "calibrate=false"]
    found = metrics(simulate(tmp_path / "run", *TINY, *words, data=sites / "north"))
    assert found["thresholds"] == {}
    assert [note for note in found["notes"] if cause in note and "flwr-client calibrate" in note]


def test_a_hospitals_own_report(unshrunk_run, tmp_path, open_page):
    site = write_site(tmp_path / "<script>", PhantomSite((15, 15, 15), lesions=False))
    rows = list(csv.DictReader((site / "labels.csv").open()))
    lines = [
        f"{row['file']},{row['label']},{'AP' if n % 2 else 'pa'},{'FM'[n % 2]},{('009Y', '70', '')[n % 3]}"
        for n, row in enumerate(rows)
    ]
    (site / "labels.csv").write_text("\n".join(["file,label,View,Sex,Age", *lines]))
    found = json.loads(
        command("flwr-client", "evaluate", unshrunk_run / "model", site, "--json", "--prevalence", "2%").stdout
    )
    sizes = {kind: {name: row["n"] for name, row in groups.items()} for kind, groups in found["by"].items()}
    assert sizes == {
        "view": {"AP": 22, "PA": 23},
        "sex": {"female": 23, "male": 22},
        "age": {"under 18": 15, "65 and over": 15, "unknown": 15},
    }
    stated, own = found["ppv_by_prevalence"][:2]
    called = np.array(found["confusion"])[:, 2]
    assert (stated["prevalence"], own["prevalence"]) == (0.02, 1 / 3)
    assert 0 < own["ppv"]["value"] == called[2] / called.sum() < 1
    hits, false_alarms = 0.02 * called[2] / 15, 0.98 * called[:2].sum() / 30
    assert stated["ppv"]["value"] == pytest.approx(hits / (hits + false_alarms))
    report = tmp_path / found["report"]
    text = open_page(report)
    assert ("The model at <script>" in text, text.count("Labelled"), report.stat().st_mode & 0o077) == (True, 12, 0)


def test_predict_says_what_the_model_cannot_tell_and_takes_a_prevalence(sites, tmp_path):
    model = simulate(tmp_path / "run", *TINY, "rounds=1", "calibrate=false", data=sites / "east") / "model"
    file, odds = save_film(tmp_path / "film.png", 0), []
    for words in ([], ["--prevalence", "normal=0.9,pneumonia=0.04"]):
        done = command("flwr-client", "predict", model, file, "--csv", tmp_path / "out.csv", *words)
        assert "can't tell pneumonia from covid-19: no site had enough patients of both" in done.stderr
        (row,) = csv.DictReader((tmp_path / "out.csv").open())
        odds.append(float(row["normal"]) / float(row["pneumonia"]))
    assert odds[1] / odds[0] == pytest.approx(0.9 / 0.04, rel=1e-3)
    assert float(row["covid-19"]) / float(row["pneumonia"]) == pytest.approx(0.06 / 0.04, rel=1e-3)
    assert "can't tell pneumonia from covid-19" in (model / "MODEL_CARD.md").read_text()


@pytest.mark.slow
def test_a_site_too_small_to_validate_still_gets_a_model_that_works(tmp_path):
    site, new = (
        write_site(tmp_path / "small", PhantomSite((15, 15, 15))),
        write_site(tmp_path / "new", PhantomSite((10, 10, 10))),
    )
    (site / "site.yaml").write_text("policy: {min_patients: 5}")
    found = metrics(simulate(tmp_path / "run", "model.side=64", data=site, external=new))
    assert [each["verdict"] for each in found["distinctions"]] == ["unchecked"] * 2
    assert found["test"]["external"]["new"]["balanced_accuracy"] > 0.8
    assert (found["calibrated"], len(found["limits"])) == (False, 2)


def test_ppv_follows_bayes():
    assert ppv_at(0.01, Estimate(0.9, 0.8, 1), Estimate(0.9, 0.8, 1)).value == pytest.approx(0.009 / (0.009 + 0.099))


def test_ages():
    ages = ["045Y", "018M", "4.5E+01", "45,5", "3 weeks", "", "old", "414", age_between("19801231", "20201230")]
    assert [read_age(age) for age in ages] == pytest.approx([45, 1.5, 45, 45.5, 3 / 52.18, None, None, None, 39])


def test_adapting_is_kept_only_when_it_helps(learnt_run, tmp_path):
    site, state = write_site(tmp_path / "site", PhantomSite((15, 15, 15))), StateFolder(tmp_path / "state")
    _, kept = adapt(
        open_model(learnt_run / "model", "cpu"), Hospital(state, site), tmp_path / "same", "f1", include_trained=True
    )
    assert not kept
    assert not (tmp_path / "same").exists()

    # At this hospital, what the federation calls pneumonia counts as normal, and the other way round.
    (site / "site.yaml").write_text("labels: {normal: pneumonia, pneumonia: normal}")
    found, kept = adapt(
        open_model(learnt_run / "model", "cpu"), Hospital(state, site), tmp_path / "new", "f1", include_trained=True
    )
    assert (kept.adaptation, found.films) == (found, 36)
    before, after = (
        evaluate_site(open_model(folder, "cpu"), Hospital(state, site), "auto")
        for folder in (learnt_run / "model", tmp_path / "new")
    )
    assert before.metrics().balanced_accuracy().value < 0.4 < 0.8 < after.metrics().balanced_accuracy().value
    changed = [
        name
        for name, tensor in after.model.network.state_dict().items()
        if not tensor.equal(before.model.network.state_dict()[name])
    ]
    assert all(".fc3." in name for name in changed)
    assert "Adapted to one hospital" in (tmp_path / "new/MODEL_CARD.md").read_text()


def test_adapting_refuses_films_that_lack_a_class(tiny_run, sites, tmp_path):
    done = command(
        "flwr-client",
        "adapt",
        tiny_run / "model",
        sites / "east",
        "--out",
        tmp_path / "new",
        "--include-trained",
        status=2,
    )
    assert "fewer than 5 patients of covid-19" in done.stderr


def test_adapting_to_noise_shows_no_gain(tiny_run, tmp_path):
    site = write_site(tmp_path / "site", PhantomSite((15, 15, 15), lesions=False))
    assert not adapt(open_model(tiny_run / "model", "cpu"), Hospital(StateFolder(None), site), tmp_path / "new", "f1")[
        1
    ]


def test_the_model_card(tiny_run):
    card = (tiny_run / "model/MODEL_CARD.md").read_text()
    for part in ("Intended use", "Method", "Training data", "External results", "Shortcut audit", "Privacy", "Limits"):
        assert f"\n## {part}\n" in card
    assert "| east | normal 15, pneumonia 15 |" in card
    assert "| west | none | – | no |" in card
    assert f"| abroad | 18 | {metrics(tiny_run)['test']['external']['abroad']['healthy_against_sick']:.2f} (" in card


def test_a_model_is_stored_whole(tiny_run, tmp_path):
    model, record = load_model(tiny_run / "model")
    save_model(model, tmp_path, record.facts)
    for name in ("model.json", "model.safetensors", "MODEL_CARD.md"):
        assert (tmp_path / name).read_bytes() == (tiny_run / "model" / name).read_bytes()


def test_predict_holds_no_more_for_more_films(tiny_run, tmp_path):
    model = open_model(tiny_run / "model", "cpu")
    file, peaks = str(save_film(tmp_path / "film.png", 0)), []
    for count in (100, 1000):
        tracemalloc.start()
        assert sum(1 for _ in predict(model, (file for _ in range(count)))) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 200_000


def test_a_simulation_from_python(sites, tmp_path):
    run = cxrfed.simulate(*TINY, data=sites, out=tmp_path / "run", rounds=1, recipe={"epochs": 2}, calibrate=False)
    assert (run.metrics["rounds"], run.metrics["calibrated"], run.report.exists()) == (1, False, True)
    assert "cannot be read" in run.load_model().predict(tmp_path / "absent.png")[0].error
    with pytest.raises(cxrfed.InputError, match="Did you mean rounds"):
        cxrfed.simulate(roundz=1)
