"""Studies as `flwr-client studies` shows them. Titles and purposes are the coordinator's text."""

import json
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cxrfed.client.config.site_file import read_site_file
from cxrfed.client.oversight.exposure import Exposure
from cxrfed.client.oversight.standing import USUAL_JOBS, limits
from cxrfed.common.errors import InputError
from cxrfed.common.task.migrations import task_of
from cxrfed.common.terminal import one_line, print_table

_JOBS = {
    "train": "train a model on this site's films, and test it here",
    "evaluate": "test an existing model on this site's films",
    "count": "count this site's patients by class",
}


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"


def _protection(settings: dict[str, Any]) -> list[tuple[str, str]]:
    privacy = settings["privacy"]
    promise = f"ε = {privacy['epsilon']:g} at δ = {privacy['delta']:g}" if privacy["epsilon"] else "off"
    return [("differential privacy", promise), ("secure aggregation", "on" if settings["secure"] else "off")]


def _who_sees_what(study: dict[str, Any]) -> str:
    """Under the site's policy as it is now, which is the one that the next request meets."""
    try:
        policy, settings = read_site_file(Path(study["site"])).policy, study["settings"]
    except InputError as error:
        return f"Nothing is sent while the policy cannot be read. {error}"
    exposure = Exposure(
        policy=policy,
        job=study["job"],
        private=bool(settings["privacy"]["epsilon"]),
        masked=settings["secure"],
        by_the_run=settings["min_contributors"],
    )
    return str(exposure)


def print_study(study: dict[str, Any]) -> None:
    settings = study["settings"]
    task = task_of(settings["model"])
    model: dict[str, Any] = {key: value for key, value in settings["model"].items() if key != "task"} | {
        "classes": task.names
    }
    settings = settings | {"model": model}
    rows = [
        ("coordinator", study["coordinator"] or "(not recorded)"),
        ("title", study["title"] or "(none given)"),
        ("purpose", study["purpose"] or "(none given)"),
        ("asks to", _JOBS[study["job"]]),
        ("films", study["site"]),
        ("data set", f"{study['dataset']}: {study['filter']}" if study.get("dataset") else "all films"),
        ("findings" if task.findings else "classes", ", ".join(task.names)),
    ]
    if study["job"] != "count":
        rows.append(("model", f"{model['backbone']} at {model['preprocessing']['side']} pixels"))
        rows += _protection(settings)
    if study["job"] == "train":
        rows.append(("rounds", str(settings["rounds"])))
    if "min_contributors" in settings:
        rows.append(("who sees what", _who_sees_what(study)))
    if earlier := study.get("earlier_runs"):
        rows.append(("model comes from", f"runs {', '.join(earlier)}, at {', '.join(study['trained_at'])}"))
    # A count's plan names a model only because every plan does.
    acted_on = {"train": settings, "evaluate": {"model": model, "privacy": settings["privacy"]}}
    settings = acted_on.get(study["job"], {"classes": model["classes"]})
    rows += [("run", study["run"]), ("all settings", " ".join(_flattened(settings)))]
    if standing := study["standing"]:
        plan = study["settings"] | {"study": study}
        rows += [("approved until", standing["until"]), ("also approved", "; ".join(limits(plan, standing["jobs"])))]
    elif study["under"] and study["status"] == "approved":
        rows.append(("approved with", f"study {study['under']}"))
    print(f"Study {study['id']}: {study['status']}")
    # Wrapped here, and indented, so that a long purpose cannot pass for the lines below it.
    width = max(60, min(shutil.get_terminal_size().columns, 120))
    for name, text in rows:
        indents: dict[str, Any] = {"initial_indent": f"  {name}:".ljust(24), "subsequent_indent": " " * 24}
        print(textwrap.fill(one_line(text), width, break_on_hyphens=False, **indents))


def print_studies(studies: Sequence[dict[str, Any]]) -> None:
    print_table(
        ["id", "status", "asked on", "coordinator", "job", "title"],
        (
            [
                each["id"],
                each["status"],
                each["changes"][0]["time"][:10],
                each["coordinator"],
                each["job"],
                each["title"],
            ]
            for each in studies
        ),
    )
    for study in studies:
        if study["status"] == "waiting":
            print()
            print_study(study)
            print_choices(study)


def print_choices(study: dict[str, Any]) -> None:
    print(f"Decide with `flwr-client approve {study['id']}` or `flwr-client refuse {study['id']}`.")
    if study["title"]:
        print("With `--until DATE`, you also approve, up to that day:")
        print(*(f"  - {line}" for line in limits(study["settings"] | {"study": study}, USUAL_JOBS)), sep="\n")
