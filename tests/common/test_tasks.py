"""Tasks from YAML files and from the shorthands `classes` and `findings`."""

import contextlib
import itertools
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.common.config.settings import Simulation
from cxrfed.common.errors import InputError
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.parsing.user_folder import as_word
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import Describe, Request
from cxrfed.common.task.catalogue import default_task, packaged_tasks, read_task, task_of_classes, task_of_findings
from tests.support import PLAN

OWN = """\
questions:
  - {name: illness, answers: [normal, sick], positive: sick}
  - {name: cause, given: sick, answers: [pneumonia, tuberculosis], positive: tuberculosis}
findings: [épanchement]
synonyms:
  normal: [no, 01]
  tuberculosis: [tb]
"""


def task_from(*words):
    return parse_settings(Simulation, words).task


def healthy(task):
    return None if task.healthy is None else task.classes[task.healthy]


def test_the_packaged_tasks():
    tasks = packaged_tasks()
    assert task_from() == tasks["covid"] == task_of_classes(["normal", "pneumonia", "covid-19"])
    assert task_from("task=tuberculosis").classes == ("normal", "tuberculosis")
    assert (len(tasks["nih14"].findings), len(tasks["chexpert"].findings)) == (14, 13)
    for task in tasks.values():
        request = Describe(replace(PLAN, model=replace(PLAN.model, task=task)))
        assert wire.decode(wire.encode(request), Request) == request


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_task_of_ones_own_however_it_is_saved(tmp_path, encoding, newline):
    (file := tmp_path / "my task (2).yaml").write_text(OWN, encoding, newline=newline)
    task = task_from(f"task={file}")
    assert task.names == ("normal", "pneumonia", "tuberculosis", "épanchement") and len(task.topics) == 2
    words = {
        "No": "normal",
        "01": "normal",
        "TB": "tuberculosis",
        "sick": "non-normal",
        "not tuberculosis": "non-tuberculosis",
    }
    assert {word: task.labels[task.find_label(word)] for word in words} == words
    assert task.find_label("1") is None


def test_a_task_in_a_users_own_folder(tmp_path):
    for name, text in {
        "task/mine.yaml": OWN,
        "recipe/lungs.yaml": "# @package _global_\ntask: tuberculosis",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text, "utf-8")
    folder, mine = f"config_dir={tmp_path}", read_task(tmp_path / "task/mine.yaml")
    assert task_from(folder, "task=mine") == mine
    assert task_from(folder, "recipe=lungs") == packaged_tasks()["tuberculosis"]
    with pytest.raises(InputError, match=r"task=min: unknown task\. Choose one of .*mine"):
        task_from(folder, "task=min")
    for text in ("task: mine", "defaults: [{task: mine}]"):
        (tmp_path / "config.yaml").write_text(text)
        assert task_from(folder) == mine
        assert task_from(folder, "findings=[mass]").findings == ("mass",)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["tuberculosis", "negative"], "negative"),
        (["tuberculosis", "normal"], "normal"),
        (["No Finding", "mass", "nodule"], "No Finding"),
        (["covid-19", "non-covid"], "non-covid"),
        (["fracture", "no fracture"], "no fracture"),
        (["covid-19", "normal", "pneumonia", "tb"], "normal"),
        (["pneumonia", "covid-19"], None),
    ],
)
def test_which_class_is_healthy_never_depends_on_the_order(classes, expected):
    tasks = [task_of_classes(order) for order in itertools.permutations(classes)]
    assert [task.classes for task in tasks] == list(itertools.permutations(classes))
    assert set(map(healthy, tasks)) == {expected}
    assert len({tuple(task.classes[index] for index in task.positives) for task in tasks}) == 1


@pytest.mark.parametrize("classes", ["[gesund,krank]", "[0,1]", "[normal,control,mass]", "[clear,pneumonia]"])
def test_it_asks_where_the_healthy_class_is_unclear(classes):
    with pytest.raises(InputError, match=r"not clear which of .* is healthy\. Add healthy=NAME"):
        task_from(f"classes={classes}")


@pytest.mark.parametrize(
    ("words", "classes", "expected"),
    [
        (["classes=[1,0]", "healthy=0"], ("1", "0"), "0"),
        (["classes=[01,02,1e3]", "healthy=02"], ("01", "02", "1e3"), "02"),
        (["classes=[true,false]", "healthy=false"], ("true", "false"), "false"),
        (["classes=[viral,bacterial]", "healthy=none"], ("viral", "bacterial"), None),
        (["classes=[flu,covid-19]", "healthy=none"], ("flu", "covid-19"), None),
        (["classes=[mild,none]", "healthy=none"], ("mild", "none"), "none"),
        (["classes=['no finding', neumonía]"], ("no finding", "neumonía"), "no finding"),
        (["classes=tb,normal"], ("tb", "normal"), "normal"),
        ([as_word("classes", [2, "é b"]), as_word("healthy", 2)], ("2", "é b"), "2"),
    ],
)
def test_names_on_the_command_line_are_taken_as_typed(words, classes, expected):
    task = task_from(*words)
    assert (task.classes, healthy(task)) == (classes, expected)


def test_only_a_class_that_denies_the_other_takes_in_all_other_films():
    denial, disease = (task_of_classes([name, "covid-19"]) for name in ("non-covid", "pneumonia"))
    assert [denial.find_label(word) for word in ("normal", "pneumonia", "non-covid")] == [0, 0, 0]
    assert [disease.find_label(word) for word in ("normal", "pneumonia", "covid")] == [None, 0, 1]


def test_findings_know_the_packaged_spellings_and_exclude_nothing():
    task = task_from("findings=[pleural effusion,cardiomegaly]")
    assert task == task_of_findings(["pleural effusion", "cardiomegaly"])
    assert (task.names, len(task.topics), task.healthy) == (("pleural effusion", "cardiomegaly"), 2, None)
    assert [task.find_label(word) for word in ("Effusion", "no cardiomegaly", "normal")] == [1, 2, None]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["classes=[normal]"], "at least two"),
        (["classes=[normal,tb,TB]"], "once"),
        (["classes=[normal,tb"], "cannot be read"),
        (["classes=[normal,[tb]]"], "cannot be read"),
        (["classes=[normal,=1+1]"], "cannot be a name"),
        (["classes=[normal,tb]", "healthy=well"], "is not a class"),
        (["healthy=normal"], "names one of `classes`, which is not set"),
        (["task=covid", "findings=[mass]"], "only one"),
        (["findings=[]"], "at least 1"),
        (["findings=[mass,none]"], "Leave it out"),
        (["findings=[mass,nodule]", "hierarchy=hierarchical"], "use hierarchy=flat"),
    ],
)
def test_a_bad_shorthand_is_refused_by_cause(words, cause):
    with pytest.raises(InputError, match=cause):
        task_from(*words)


BAD_FILES = {
    "has no `questions:`": "",
    "a list of names": "findings: effusion, mass",
    "list of names": "findings:\n  - name: effusion",
    "at line 2": "findings:\n\t- effusion",
    "given twice": "findings: [mass]\nfindings: [nodule]",
    "synonym: unknown": "findings: [mass]\nsynonym: {mass: [lump]}",
    "'mas' is not an answer": "findings: [mass]\nsynonyms: {mas: [lump]}",
    "'flu' is not an answer": OWN + "includes: {tuberculosis: [flu]}",
    "'lump' means both": "findings: [mass, nodule]\nsynonyms: {mass: [lump], nodule: [lump]}",
    "'mass|nodule' cannot be a name": "findings: [mass|nodule]",
    "Add `positive:`": "questions: [{name: illness, answers: [a, b]}]",
    "c is not an answer to illness": "questions: [{name: illness, answers: [a, b], positive: c}]",
    "an earlier question's answer": "questions: [{name: cause, given: sick, answers: [a, b]}]",
    "at most 32": f"findings: {[f'f{number}' for number in range(33)]}",
    "Upgrade": "format: 2\nfindings: [mass]",
    "Write the value out": "findings: [mass]\nsynonyms: {mass: &words [lump], no mass: *words}",
    "deep nesting": "findings: " + "[" * 5000,
    "over 100 kB": "findings: [mass]\n" + "#" * 100_000,
    "Save it as UTF-8": "findings: [\udce9panchement]",
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, cause):
    (file := tmp_path / "task.yaml").write_text(BAD_FILES[cause], "utf-8", "surrogateescape")
    with pytest.raises(InputError, match=f"{re.escape(str(file))}: .*{re.escape(cause)}"):
        read_task(file)


@given(st.integers(0, len(OWN)), st.integers(0, 12), st.text(" \n\t:-,[]{}&*!#'\"ab1", max_size=3))
def test_a_slip_of_the_hand_gives_a_task_or_a_clear_error(tmp_path_factory, place, lost, typed):
    (file := tmp_path_factory.getbasetemp() / "slip.yaml").write_text(
        OWN[:place] + typed + OWN[place + lost :], "utf-8"
    )
    with contextlib.suppress(InputError):
        task = read_task(file)
        assert [task.find_label(name) for name in task.labels] == list(range(len(task.labels)))


def test_a_coarse_label_allows_the_classes_that_it_does_not_deny():
    task = default_task()
    allowed = {word: task.members[task.find_label(word)].tolist() for word in ("non-covid", "sick", "SARS-CoV-2")}
    assert allowed == {"non-covid": [1, 1, 0], "sick": [0, 1, 1], "SARS-CoV-2": [0, 0, 1]}
