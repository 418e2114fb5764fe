import csv
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from sklearn.metrics import roc_auc_score

import cxrfed
from cxrfed.common.errors import InputError
from cxrfed.simulation.phantoms import PhantomSite, write_site
from tests.support import APT, ROOT, THREE_ROUNDS, TINY, command, metrics, rounds, save_film, simulate, weights


def test_the_run_folder(tiny_run, open_page):
    found, lines = metrics(tiny_run), rounds(tiny_run)
    assert (found["format"], found["rounds"], found["synthetic"], len(lines)) == (1, 3, False, 3)
    assert {name: site["n"] for name, site in found["test"]["sites"].items()} == {"east": 10, "north": 15, "west": 6}
    assert (found["test"]["all"]["n"], found["test"]["external"]["abroad"]["n"]) == (31, 18)
    assert found["test"]["sites"]["west"]["auroc"]["covid-19"] is None
    assert (lines[0]["sites"], lines[0]["contributors"]["covid-19"]) == (["east", "north"], [])
    text = open_page(tiny_run / "report.html")
    assert "not a medical device" in text
    assert "15 / 5 / 5" in text


def test_the_kept_model_is_the_best_rounds(sites, tmp_path):
    words = [*TINY, "recipe=fedavg", "recipe.learning_rate=0.01"]
    run = simulate(tmp_path / "long", *words, "rounds=6", data=sites)
    by_site = [np.array([site["balanced_accuracy"] for site in line["val_by_site"].values()]) for line in rounds(run)]
    within = [np.average(each[:, 0], weights=each[:, 1]) for each in by_site]
    assert within[metrics(run)["kept_round"] - 1] == pytest.approx(max(within))
    shorter = simulate(tmp_path / "short", *words, f"rounds={metrics(run)['kept_round']}", data=sites)
    assert np.array_equal(weights(run), weights(shorter))


def test_the_judged_model_is_a_running_mean_that_training_ignores(tmp_path):
    sheet = write_site(tmp_path / "data/alone", PhantomSite((8, 8, 8))) / "labels.csv"
    words = [*TINY, "recipe=fedavg", "recipe.validate=false", "wire_bits=32", f"data={sheet.parent}"]
    first, second, third = (weights(simulate(tmp_path / f"{n}", *words, f"rounds={n}")) for n in (1, 2, 3))
    smoothed = weights(simulate(tmp_path / "smoothed", *words, "rounds=3", "smoothing=0.75"))
    counters = (third == 3 * first) & (first > 0)
    expected = 0.75 * (0.75 * first + 0.25 * second) + 0.25 * third
    assert np.allclose(smoothed[~counters], expected[~counters], atol=1e-6)


def test_a_run_of_format_1_goes_on_with_the_recipe_it_began_with(sites, tmp_path):
    words, run = [*TINY, "rounds=2", f"data={sites}"], tmp_path / "run"
    run.mkdir()
    config = Path(__file__).with_name("config-format-1.yaml").read_text()
    (run / "config.yaml").write_text(config.replace("SITES", str(sites)))
    then = ["batch_size=32", "learning_rate=0.0002", "dropout=[0.6,0.3]", "frozen_stages=4"]
    then += ["freeze_statistics=true", "class_weights=true"]
    expected = simulate(
        tmp_path / "then", *words, "recipe=fedavg", "wire_bits=32", *(f"recipe.{each}" for each in then)
    )
    assert np.array_equal(weights(simulate(run, *words)), weights(expected))
    with pytest.raises(InputError, match="holds a finished run"):
        simulate(run, *words)


def test_a_checkpoint_of_a_newer_format_is_refused_and_kept(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    (run / "metrics.json").unlink()
    checkpoint = safetensors.numpy.save({}, {"format": "99", "history": "{}"})
    (run / "checkpoint.safetensors").write_bytes(checkpoint)
    with pytest.raises(InputError, match=r"checkpoint\.safetensors: is from a newer cxrfed"):
        simulate(run)
    assert (run / "checkpoint.safetensors").read_bytes() == checkpoint


def test_another_seed_gives_another_model(tiny_run, sites, tmp_path):
    other = simulate(tmp_path / "run", *THREE_ROUNDS, "seed=1", data=sites)
    assert not np.array_equal(weights(other), weights(tiny_run))


@pytest.mark.slow
def test_ray_gives_the_same_model_beside_a_users_own_modules(tiny_run, sites, tmp_path):
    (tmp_path / "common").mkdir()
    for file in ("client.py", "simulation.py", "common/__init__.py"):
        (tmp_path / file).write_text("raise SystemExit('the wrong module')")
    with tempfile.TemporaryDirectory() as logs:  # short, since Ray puts its sockets there
        words = ["run", *THREE_ROUNDS, "backend=ray", f"data={sites}", "out=run"]
        # One worker, since each has to load PyTorch. test_cluster has several.
        command("flwr-sim", *words, cwd=tmp_path, env={"RAY_TMPDIR": logs, "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'})
        started = {file.stem for file in Path(logs, "ray/session_latest/logs").iterdir()}
    assert "raylet" in started
    assert not {"dashboard"} & started, "this process of Ray's contacts cloud metadata services"
    assert np.array_equal(weights(tmp_path / "run"), weights(tiny_run))


def test_predict_and_evaluate_agree_with_the_run(teachers_run, teachers, external, tmp_path):
    model, site = teachers_run / "model", external / "abroad"
    (tmp_path / "=bad.png").write_bytes(b"")
    done = command("flwr-client", "predict", model, site, "=bad.png", "--csv", "out.csv", status=2, cwd=tmp_path)
    *rows, bad = csv.DictReader((tmp_path / "out.csv").open())
    assert list(bad) == [
        "file",
        "prediction",
        "normal",
        "pneumonia",
        "covid-19",
        "warning",
        "error",
        "accession",
        "instance_uid",
        "model",
        "model_sha256",
    ]
    assert (bad["file"], "empty" in bad["error"], "empty" in done.stderr) == ("'=bad.png", True, True)
    auroc = roc_auc_score(["/p2" in row["file"] for row in rows], [float(row["covid-19"]) for row in rows])
    assert metrics(teachers_run)["test"]["external"]["abroad"]["auroc"]["covid-19"] == pytest.approx(auroc, abs=0.005)

    found = json.loads(command("flwr-client", "evaluate", model, teachers / "north", "--json").stdout)
    expected = metrics(teachers_run)["test"]["sites"]["north"]
    assert found["confusion"] == expected["confusion"]
    for name in ("accuracy", "balanced_accuracy", "sensitivity", "specificity", "ppv"):
        assert found["intervals"][name] == expected["intervals"][name]
    # What a site sends is rounded: AUROC to three digits, and AU-PRC to two.
    assert found["auroc"] == pytest.approx(expected["auroc"], abs=0.0005)
    assert {name: figure and round(figure, 2) for name, figure in found["auprc"].items()} == expected["auprc"]


@pytest.mark.slow
def test_phantoms_are_learnt_and_marked_as_synthetic(tmp_path, open_page):
    done = command("flwr-sim", "run", "model.side=64", "rounds=3", "out=run", cwd=tmp_path)
    found = metrics(tmp_path / "run")
    assert found["test"]["all"]["balanced_accuracy"] > 0.9
    assert found["test"]["external"]["phantom-elsewhere"]["balanced_accuracy"] > 0.85
    assert found["synthetic"]
    assert json.loads((tmp_path / "run/model/model.json").read_text())["synthetic"]
    assert "Synthetic" in done.stdout
    assert "Synthetic" in open_page(tmp_path / "run/report.html")
    assert "left" in done.stderr


@pytest.mark.parametrize("hierarchy", ["flat", "hierarchical"])
def test_a_run_says_at_the_start_what_can_be_learnt(sites, tmp_path, hierarchy):
    words = [*TINY, "rounds=1", f"hierarchy={hierarchy}", "secure_aggregation=false", f"data={sites}"]
    said = command("flwr-sim", "run", *words, "sites=[east,west]", f"out={tmp_path / 'two'}").stderr
    start = said[: said.index("round 1/")]
    assert "normal against pneumonia or covid-19: will be learnt from east." in start
    assert "pneumonia against covid-19: cannot be learnt, since no site has enough training patients" in start
    assert "west does not train, and only tests the model" in start and "controls" in start
    assert list(metrics(tmp_path / "two")["test"]["sites"]) == ["east", "west"]

    said = command("flwr-sim", "run", *words, "sites=[west]", f"out={tmp_path / 'one'}", status=2).stderr
    assert (said.count("no site has enough training patients"), rounds(tmp_path / "one")) == (2, [])


def test_simulated_sites_drop_out_by_the_seed(teachers, tmp_path):
    words = [*TINY, "rounds=4", "recipe=fedavg", "site_dropout=0.3"]
    one, other = (simulate(tmp_path / name, *words, data=teachers) for name in ("one", "other"))
    lines = rounds(one)
    assert all(sorted([*line["sites"], *line["missed"]]) == ["east", "north", "west"] for line in lines)
    assert {len(line["sites"]) for line in lines} == {2, 3}
    assert np.array_equal(weights(one), weights(other))
    assert len(metrics(one)["test"]["sites"]) == 3


def test_all_bad_input_is_listed_before_training(tmp_path):
    data = tmp_path / "data"
    (data / "empty").mkdir(parents=True)
    save_film(data / "a/one.png", 0)
    (data / "a/torn.png").write_bytes(b"\x89PNG")
    (data / "a/labels.csv").write_text("file,label\none.png,flu\ngone.png,normal\ntorn.png,normal\n")
    done = command("flwr-sim", "run", "roundz=2", "model=b9", f"data={data}", "out=run", status=2, cwd=tmp_path)
    for cause in ("roundz", "b9", "empty: has no labelled films", "'flu'", "gone.png", "torn.png"):
        assert cause in done.stderr
    assert not (tmp_path / "run").exists()


def test_another_run_is_never_overwritten(tiny_run, sites, external):
    before = {file: file.read_bytes() for file in tiny_run.rglob("*") if file.is_file()}
    for out, words, cause in (
        (tiny_run, "rounds=3", "finished"),
        (tiny_run, "seed=4", "was 0"),
        (sites, "seed=0", "other"),
    ):
        with pytest.raises(InputError, match=cause):
            simulate(out, *TINY, "rounds=3", words, data=sites, external=external)
    assert before == {file: file.read_bytes() for file in tiny_run.rglob("*") if file.is_file()}


def test_other_classes_and_a_hostile_site_name(tmp_path, open_page):
    name = "<script>alert(1)<\\script> $x$ [bold]"
    for seed in range(40):
        save_film(tmp_path / "data" / name / ("Clear", "TB")[seed % 2] / f"{seed}.png", seed, seed % 2)
    words = [*TINY, "rounds=1", "classes=[clear,tb]"]
    with pytest.raises(InputError, match="Add healthy=NAME"):
        simulate(tmp_path / "run", *words, data=tmp_path / "data")
    run = simulate(tmp_path / "run", *words, "healthy=clear", data=tmp_path / "data")
    assert list(metrics(run)["test"]["sites"][name]["auroc"]) == ["clear", "tb"]
    assert name in open_page(run / "report.html")
    # The site names no splits, so only the record of having trained keeps its training films out.
    found = json.loads(command("flwr-client", "evaluate", run / "model", tmp_path / "data" / name, "--json").stdout)
    assert found["n"] == metrics(run)["test"]["all"]["n"] < 40


@pytest.mark.parametrize("hierarchy", ["flat", "hierarchical"])
@pytest.mark.slow
def test_a_site_with_coarse_labels_contributes_to_the_model(sites, tmp_path, hierarchy):
    shutil.copytree(sites / "east", tmp_path / "data/east")
    sheet = write_site(tmp_path / "data/coarse", PhantomSite((25, 25, 50))) / "labels.csv"
    sheet.write_text(sheet.read_text().replace("normal", "non-covid").replace("pneumonia", "non-covid"))
    words = [
        "model.weights=imagenet",
        "model.side=64",
        "rounds=1",
        f"hierarchy={hierarchy}",
        "secure_aggregation=false",
    ]
    run = simulate(tmp_path / "run", *words, data=tmp_path / "data")
    found = metrics(run)["test"]
    assert found["sites"]["coarse"]["confusion_rows"][-1] == "non-covid"
    assert min(found["sites"]["coarse"]["balanced_accuracy"], found["all"]["balanced_accuracy"]) > 0.8


@pytest.mark.parametrize("package", ["client", "server", "simulation"])
def test_each_command_tells_its_version(package):
    name = {"simulation": "sim"}.get(package, package)
    assert command(f"flwr-{name}", "--version").stdout == f"cxrfed {cxrfed.__version__}\n"


@pytest.mark.parametrize("package", ["client", "server", "simulation"])
def test_help_loads_nothing_heavy(package):
    code = f"import sys, cxrfed.{package}.cli; print(*{{'torch', 'flwr', 'hydra', 'numpy'}} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""


@pytest.mark.slow
def test_the_wheel_holds_every_config_and_template(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    expected = {
        file.relative_to(source).as_posix()
        for kind in ("py", "yaml", "html", "md", "safetensors")
        for file in source.rglob(f"*.{kind}")
    }
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"cxrfed"}
    packed = {*names, *(name.removeprefix("cxrfed/") for name in names)}
    assert {name.split("/")[0] for name in expected - packed} <= {
        "tests",
        "benchmarks",
        "deploy",
        "docs",
        "README.md",
        "CHANGELOG.md",
    }


@pytest.mark.slow
def test_a_whole_run_learns_in_bfloat16(teachers, tmp_path):
    full, half = (
        simulate(tmp_path / precision, *APT, "rounds=4", f"recipe.precision={precision}", data=teachers)
        for precision in ("float32", "bfloat16")
    )
    assert not np.array_equal(weights(full), weights(half))
    assert all(metrics(run)["test"]["all"]["healthy_against_sick"] > 0.9 for run in (full, half))
