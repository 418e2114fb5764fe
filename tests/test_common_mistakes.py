"""What a new user reads after a common mistake names the file or setting, the cause and the remedy."""

import shutil

import pytest

from cxrfed.common.config.settings import Deployment, Simulation
from cxrfed.common.errors import InputError
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.storage import write_whole
from cxrfed.common.terminal import explain
from cxrfed.server.jobs.run_folder import RunFolder
from tests.support import TINY, command, save_film, simulate


@pytest.fixture
def site(tmp_path):
    save_film(tmp_path / "north" / "a.png", 0)
    (tmp_path / "north" / "labels.csv").write_text("file,label,patient_id\na.png,Pos,1\n")
    return tmp_path / "north"


def check(site, settings=None):
    if settings:
        (site / "site.yaml").write_text(settings)
    return command("flwr-client", "check", site, status=2).stdout


UNDER_POLICY = "unknown setting. Did you mean `min_patients:`, indented under `policy:`?"
PAIRS = "must be written as `name: value` pairs, with a space after each colon."


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("colums: {file: x}", "colums: unknown setting. Did you mean `columns:`?"),
        ("policy:\nmin_patients: 10", f"min_patients: {UNDER_POLICY}"),
        ("policy.min_patients: 10", f"policy.min_patients: {UNDER_POLICY}"),
        ("policy: {min_patient: 10}", f"policy.min_patient: {UNDER_POLICY}"),
        ("policy:\n  opt_out: a.csv", "policy.opt_out: unknown setting. Did you mean `opt_out:`, not indented?"),
        ("pacs: {url: 'https://pacs', password: secret}", "pacs.password: unknown setting. Correct or remove it."),
        ("policy: {min_patients: ten}", "policy.min_patients: must be a whole number."),
        ("policy: {min_patients: 0}", "policy.min_patients: must be greater than or equal to 1."),
        ("policy: {max_run_epsilon: '2,5'}", "policy.max_run_epsilon: must be a number, such as 0.5."),
        ("policy: {require_dp: maybe}", "policy.require_dp: must be true or false."),
        ("policy: {models: b0}", "policy.models: must be a list, such as [a, b]."),
        ("columns:\n  label:Diagnosis", f"columns: {PAIRS}"),
        ("films:images", PAIRS),
        ("columns: {label: {a: b}}", "columns.label: must be one word or text, or a list, such as [a, b]."),
        ("split_lists: {valid: a.txt}", "split_lists.valid: must be 'train', 'val' or 'test'."),
        ("films: .\npolicy: {}\npolicy: {}", "`policy:` is given twice, in lines 2 and 3. Join the two into one."),
    ],
)
def test_a_mistake_in_site_yaml(site, settings, said):
    lines = check(site, settings).splitlines()
    assert lines[0] == f"The films in {site} were not counted. See the problem below."
    assert [line for line in lines if "problem:" in line] == [f"  problem: site.yaml: {said}"]


def test_a_mistyped_folder_is_named_and_is_not_said_to_have_no_films(site):
    shutil.rmtree(site)
    said = check(site)
    assert f"The films in {site} were not counted" in said and "does not exist" in said and "0 usable" not in said


def test_the_folder_above_a_site_points_to_the_site(site):
    assert f"If {site} is the site's folder, give that one." in check(site.parent)
    assert "site's folder" not in check(site)


def test_an_unknown_label_comes_with_an_example_and_a_misspelt_meaning_is_blamed_on_site_yaml(site):
    said = check(site)
    assert "the task does not know 'Pos' (1), as for a.png" in said and "`labels: {YOUR_WORD: normal}`" in said
    assert "If the study has another task, add its --task" in said
    assert "site.yaml maps 'Pos' to the unknown label 'pnemonia'" in check(site, "labels: {Pos: pnemonia}")


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("epsilon=3", "epsilon: unknown setting. Did you mean privacy.epsilon?"),
        ("model_side=64", "model_side: unknown setting. Did you mean model.side?"),
        ("colour=red", "colour: unknown setting. docs/settings.md lists the settings."),
        ("rounds=many", "rounds: must be a whole number."),
        ("sites=north", "sites: must be a list, such as [a, b]."),
        ("secure_aggregation=maybe", "secure_aggregation: must be true or false, or 'auto'."),
        ("model=efficientnet-b0", "model.backbone: is not an allowed value. Check its spelling."),
    ],
)
def test_a_mistake_in_a_setting(word, said):
    with pytest.raises(InputError) as caught:
        parse_settings(Deployment, [word])
    assert caught.value.lines == (said,)


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["keygen", "keys/own"], 1, "keys/own: the file or its folder does not exist."),
        (["check", "north", "--state", "north/a.png"], 1, "north/a.png: a file stands where a folder is needed."),
        (["predict", "north", "north"], 2, "Give a run's whole `model` folder, such as runs/first/model."),
    ],
)
def test_a_path_of_the_wrong_kind(site, words, status, said):
    assert said in command("flwr-client", *words, status=status, cwd=site.parent).stderr


def test_a_folder_in_place_of_a_file(tmp_path):
    with pytest.raises(OSError) as caught:
        write_whole(tmp_path, "text")
    assert explain(caught.value) == f"{tmp_path}: is a folder, but a file is needed here. Give the name of a file."


def test_the_folder_of_another_command_is_not_taken_for_a_run_with_other_settings(tmp_path):
    with RunFolder(tmp_path, Simulation()).claimed():
        pass
    with pytest.raises(InputError, match="holds the results of another command"):
        RunFolder(tmp_path, Deployment()).check_available()


@pytest.mark.parametrize("share", ["5", "0", "nan", "normal=0.9"])
def test_evaluate_takes_one_prevalence_below_one(site, share):
    said = command("flwr-client", "evaluate", site, site, "--prevalence", share, status=2).stderr
    assert "is not one share" in said and "0.05 or 5%" in said


def test_a_simulation_keeps_its_state_where_the_client_does(sites, tmp_path, monkeypatch):
    """A second state folder would be one that an opt-out does not reach."""
    monkeypatch.setenv("CXRFED_STATE", str(tmp_path / "chosen"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    simulate(tmp_path / "run", *TINY, "rounds=1", data=sites)
    assert list((tmp_path / "chosen" / "cache").glob("*.films")) and not (tmp_path / "home").exists()
