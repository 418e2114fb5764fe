import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.labels.sheets import read_sheet
from cxrfed.client.training.selection import training_set
from cxrfed.common.config.settings import Simulation
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.models.network import Classifier
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.catalogue import default_task
from cxrfed.server.strategies.balancing import resample_ratios_for
from cxrfed.simulation.experiments.papers.reproduce import reproduce
from cxrfed.simulation.finding import find_sites
from cxrfed.simulation.phantoms import PhantomSite, write_site
from tests.dicoms import write_dicom
from tests.support import SHARED, TINY, command, film, metrics, needs_shared, plain_recipe, rounds, save_film

TASK = default_task()
SMALL = ("paper=efficientnet-x", *TINY, "rounds=1", "recipe.class_size=10")


def results(out):
    return list(csv.DictReader((out / "results.csv").open()))


@needs_shared
@pytest.mark.parametrize(
    ("name", "sizes"), [("raw", [7966, 5451, 152]), ("augmented", [4000, 4000, 1152]), ("balanced", [1000] * 3)]
)
def test_the_training_sets_have_the_papers_sizes(name, sizes):
    rows = read_sheet(SHARED / "covidx/train_COVIDx2.txt", SiteFile())
    labels, numbers = np.array([TASK.find_label(row.label) for row in rows]), np.arange(len(rows))
    resample_ratios = resample_ratios_for(np.bincount(labels, minlength=6), TASK, plain_recipe(training_set=name))
    built = training_set(FilmSet(numbers, numbers, labels[:, None], numbers), resample_ratios, 0)
    assert np.bincount(built.labels[:, 0]).tolist() == sizes
    assert [len(set(built.ids[built.labels[:, 0] == label])) for label in range(3)] == [*sizes[:2], 152]
    assert name == "raw" or (built.moves[:, 1] > 0).sum() == sizes[2] - 152


def test_a_confusion_matrix_gives_the_papers_figures():
    confusion = np.array([[94, 6, 0], [7, 93, 0], [0, 1, 30]])
    labels, predictions = (np.repeat(index.ravel(), confusion.ravel()) for index in np.indices((3, 3)))
    films = ScoredFilms(Calls(TASK), labels[:, None], np.arange(231), np.eye(3)[predictions] - 2, predictions[:, None])
    found = Metrics(films.tally(), films.calls)
    assert [round(100 * each.value, 1) for each in (found.accuracy(), found.sensitivity(2), found.ppv(2))] == [
        93.9,
        96.8,
        100,
    ]


def test_table_4(tmp_path, open_page):
    reproduce(["paper=efficientnet-x", "table=4", f"out={tmp_path}"])
    found = {(row["row"], row["figure"]): row for row in results(tmp_path)}
    assert len(found) == 55
    assert [found[name, "X model: trainable parameters"]["ours"] for name in ("B0-X", "B3-X")] == [
        "4733311",
        "11553579",
    ]
    differences = {
        name: float(row["difference"])
        for (name, figure), row in found.items()
        if figure == "stock backbone: parameters"
    }
    assert {name: difference for name, difference in differences.items() if difference} == {"ResNet50": -26560}
    assert float(found["B0-X", "X model: million MACs"]["ours"]) == pytest.approx(385, abs=2)
    assert "1000-class" in open_page(tmp_path / "report.html")


@pytest.mark.parametrize(
    ("table", "rows", "first_row"),
    [("5", 6, "flat-raw"), ("6", 2, "b0"), ("7", 3, "flat"), ("8", 3, "b3"), ("ablation", 2, "with")],
)
def test_every_table_runs(sites, tmp_path, open_page, table, rows, first_row):
    site = write_site(tmp_path / "abroad", PhantomSite((4, 4, 4)))
    if table == "8":
        (site / "site.yaml").write_text("labels: {normal: non-covid, pneumonia: non-covid}")
    chosen = ["rows=[b0,vgg19]"] if table == "6" else []
    reproduce([*SMALL, *chosen, f"table={table}", f"data={sites}", f"external={site}", f"out={tmp_path / 'out'}"])
    found = results(tmp_path / "out")
    assert len(found) == 3 * rows
    first = found[0]
    accuracy = metrics(tmp_path / "out" / first_row / "seed-0")["test"]["external"]["abroad"]["accuracy"]
    assert float(first["low"]) <= float(first["ours"]) == pytest.approx(100 * accuracy)
    assert float(first["difference"]) == pytest.approx(100 * accuracy - float(first["paper"]))
    text = open_page(tmp_path / "out/report.html")
    for departure in ("smaller training set", "rounds is 1, not 20", "model.side is 32", "The test set"):
        assert departure in first["departures"]
        assert departure in text
    assert (tmp_path / "out/figures/flow.svg").exists() and (tmp_path / "out/tables/results.csv").exists()


def test_a_table_runs_federated_with_seeds_and_skips_what_is_done(sites, tmp_path, capsys):
    words = [*SMALL, "table=5", "rows=[flat-balanced]", "partition=folder", f"data={sites}", f"out={tmp_path}"]
    reproduce(words)
    capsys.readouterr()
    reproduce([*words, "seeds=[0,1]"])
    said = capsys.readouterr().err
    assert ("seed 0: done" in said, "Runs to start now: 1." in said, "to go" in said) == (True,) * 3
    runs = [tmp_path / f"flat-balanced/seed-{seed}" for seed in (0, 1)]
    assert rounds(runs[0])[0]["sites"] == ["east", "north", "west"]
    assert float(results(tmp_path)[0]["ours"]) == pytest.approx(
        50 * sum(metrics(run)["test"]["all"]["accuracy"] for run in runs)
    )


@pytest.mark.parametrize("name", ["resnet50", "xception", "nasnet", "mnasnet"])
def test_the_second_papers_models_take_its_crop(name):
    spec = parse_settings(Simulation, [f"model={name}", "recipe=imbalance"]).spec
    with torch.device("meta"):
        assert Classifier(spec)(torch.zeros(2, 1, 256, 256)).shape == (2, 3)


def test_covidx_as_it_is_downloaded(tmp_path):
    data, lines = tmp_path / "covidx", []
    for number in range(24):
        label, name = ("normal", "pneumonia", "COVID-19")[number % 3], f"{number:08x}-0000-4000-8000-000000000000"
        if label == "COVID-19":
            name = f"figure-{number}.jpeg"
            save_film(data / "covid-chestxray-dataset/images" / name, number, 2)
        else:
            write_dicom(data / f"rsna/stage_2_train_images/{name}.dcm", film(number, number % 3))
            name += ".png"
        lines.append(f"{number} {name} {label}\n")
    (data / "train_COVIDx2.txt").write_text("".join(lines[:18]))
    (data / "test_COVIDx2.txt").write_text("".join(lines[18:]))
    words = [*SMALL, "table=5", "rows=[flat-raw]", f"data={data}", f"out={tmp_path / 'out'}"]
    reproduce(words)
    found = metrics(tmp_path / "out/flat-raw/seed-0")
    assert (found["data"]["pooled"]["films"]["train"], found["test"]["all"]["n"]) == (
        dict.fromkeys(TASK.classes, 6),
        6,
    )

    shutil.rmtree(data / "rsna")
    with pytest.raises(InputError, match=r"lacks 16 films.*rsna-pneumonia-detection-challenge"):
        reproduce(words)
    (data / "site.yaml").write_text("leave_out_bad_rows: true")
    (site,) = find_sites(Simulation(data=str(data)), Problems())
    assert site.read_films(Simulation(), Simulation().spec).left_out == 16


def test_the_second_pipeline_on_a_two_class_tree(tmp_path, open_page):
    for number in range(60):
        folder = f"{'test' if number < 16 else 'train'}/{'non/Edema' if number % 4 else 'covid'}"
        (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(film(number, 0 if number % 4 else 2)).save(tmp_path / "data" / folder / f"{number}.png")
    words = [
        "paper=imbalance",
        *TINY,
        "trials=2",
        "folds=2",
        "candidates=2",
        "rounds=2",
        "trial_rounds=1",
        "rows=[mnasnet]",
    ]
    done = command("flwr-sim", "reproduce", *words, f"data={tmp_path / 'data'}", f"out={tmp_path / 'out'}")
    assert [row["figure"] for row in results(tmp_path / "out")] == ["AU-PRC", "AU-ROC", "specificity at 98% recall"]
    assert "substitute" in done.stdout
    assert "substitute" in open_page(tmp_path / "out/report.html")
    assert "false negative" in open_page(tmp_path / "out/mnasnet/seed-0/report.html")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "choose paper="),
        (["paper=efficientnet-x"], "choose one of 4"),
        ([*SMALL, "table=6", "rows=[b9]"], "b9 is not in"),
    ],
)
def test_a_wrong_choice_is_named(words, cause):
    with pytest.raises(InputError, match=cause):
        reproduce(words)
