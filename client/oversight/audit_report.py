"""`flwr-client audit`: what left the hospital, by study and round and in plain words."""

import json
from typing import Any

from cxrfed.client.oversight.audit import ChainCheck, read_numbers
from cxrfed.client.oversight.studies import read_studies
from cxrfed.client.state import OTHER_STATE, StateFolder
from cxrfed.common.errors import InputError
from cxrfed.common.parsing.loading import flatten
from cxrfed.common.protocol.messages import MEANINGS
from cxrfed.common.terminal import one_line, print_table

# By the name of a reply's type. A test holds this to the protocol's list.
CONTENTS = {
    "Description": "counts of films and patients by label",
    "Update": "the model's weights after training here",
    "PixelSums": "the training films' summed brightness",
    "Scores": "the model's results on groups of {split} patients",
    "Fit": "how well the model's probabilities fit groups of {split} patients",
    "Histograms": "counts of {split} patients in wide ranges of score",
    "Placements": "the summed ranks of groups of {split} patients",
    "PatientCounts": "patients by class, small counts hidden",
    "NoisyScores": "the model's results on {split} patients, with privacy noise",
    "NoisySum": "a sum over training patients, with privacy noise",
    "Keys": "keys for a secure sum",
    "Sealed": "keys for a secure sum",
    "Revealed": "keys for a secure sum",
    "Masked": "{work}, masked for a secure sum",
    "Done": "a receipt for the final model",
    "Refusal": 'a refusal, which the coordinator reads as "{why}"',
    "Moments": "sums of the training films' features",  # in logs from before 0.3
}
_REPLY_TO = {
    "Train": "Update",
    **dict.fromkeys(("PixelSumsRequest", "Survey"), "PixelSums"),  # the second in logs up to 0.4
    **dict.fromkeys(("FeatureMeanRequest", "Orient"), "NoisySum"),
    "DPGradientRequest": "NoisySum",
    "BinScores": "Histograms",
    "RankScores": "Placements",
}
_CLOSING = ("Calibrate", "BinScores", "RankScores", "Finish")
_SPLITS = {"train": "training", "val": "validation", "test": "test"}


def plain_words(entry: dict[str, Any]) -> str:
    if entry["kind"] == "Description" and entry.get("dp"):
        return "counts of training and test patients by label, with privacy noise"
    if entry["kind"] == "Done" and entry.get("work") == "FrozenWeights":
        return "a receipt for the model's frozen weights"
    split = _SPLITS.get(str(entry.get("split")), "validation or test")
    return CONTENTS.get(entry["kind"], "a message of an unknown kind").format(
        split=split,
        work=CONTENTS.get(_REPLY_TO.get(str(entry.get("work")), ""), "a contribution").format(split=split),
        why=MEANINGS.get(str(entry.get("code")), "its cause was not logged"),  # type: ignore[call-overload]
    )


def _stage(entry: dict[str, Any], latest: int | str) -> int | str:
    """A round's number, or "start" or "end". Validation belongs to the round that came before it."""
    if isinstance(entry.get("round"), int):
        return entry["round"]
    return "end" if entry.get("split") == "test" or entry.get("work") in _CLOSING else latest


def read_audit(state: StateFolder, study: str | None, expected: str | None, *, numbers: bool = False) -> dict[str, Any]:
    """`study` is a study's id or a run's. With `numbers`, each reply's own are listed too."""
    path = state.folder.absolute() / "audit.jsonl"
    if not path.exists():
        raise InputError(f"{path.parent}: holds no audit log. {OTHER_STATE}")
    records = read_studies(state)
    only = next((record.run for record in records if record.id == study), study)
    check = ChainCheck(path, expected)
    studies: dict[tuple[str, str], dict[str, Any]] = {}
    latest: dict[tuple[str, str], int | str] = {}
    for entry in check.entries():
        run = str(entry.get("run", ""))
        if only not in (None, run):
            continue
        key = run, entry["site"]
        first = {"run": run or None, "site": entry["site"], "first": entry["time"], "received": 0, "sent": {}}
        found = studies.setdefault(key, first)
        found["last"], found["coordinator"] = entry["time"], str(entry.get("coordinator", ""))
        latest[key] = _stage(entry, latest.get(key, "start")) if run else ""
        if entry["direction"] == "in":
            found["received"] += 1
            continue
        words = plain_words(entry)
        row = {"round": latest[key], "what": words, "messages": 0, "bytes": 0}
        row = found["sent"].setdefault((latest[key], words), row)
        row["messages"] += 1
        row["bytes"] += entry["size"]
        if numbers and "numbers" in entry:
            reply = {"time": entry["time"], "round": latest[key], "what": words, "numbers": read_numbers(path, entry)}
            found.setdefault("replies", []).append(reply)
    if only and not studies:
        raise InputError(f"{study}: is not a study or run in {path}. `flwr-client studies` lists them.")
    for found in studies.values():
        own = [record for record in records if record.run == found["run"]]
        changes = sorted((change for each in own for change in each.summary()["changes"]), key=lambda c: c["time"])
        found["title"] = own[-1].summary()["title"] if own else ""
        found["decisions"] = [change for change in changes if change["by"]]
        found["sent"] = list(found["sent"].values())
    chain = {"lines": check.lines, "unchained": check.unchained, "torn": check.torn, "head": check.head}
    return {
        "log": str(path),
        "intact": not check.breaks,
        "breaks": check.breaks,
        **chain,
        "studies": [*studies.values()],
    }


def _when(time: str) -> str:
    return time[:16].replace("T", " ")


def _size(size: int) -> str:
    if size < 1000:
        return f"{size} B"
    return f"{size / 1e3:.1f} kB" if size < 1e6 else f"{size / 1e6:,.1f} MB"


def _print_study(study: dict[str, Any]) -> None:
    name = f"{study['title'] or 'Untitled study'} (run {study['run']})"
    print(one_line(name if study["run"] else "Messages that name no study, as all did before 0.3"))
    span = f"{_when(study['first'])} to {_when(study['last'])} UTC"
    to = f", to the coordinator {study['coordinator']}" if study["coordinator"] else ""
    print(one_line(f"As {study['site']}{to}, {span}. Requests received: {study['received']}."))
    for change in study["decisions"]:
        print(one_line(f"{change['status'].capitalize()} by {change['by']} on {_when(change['time'])} UTC."))
    rows = ([row["round"], row["what"], row["messages"], _size(row["bytes"])] for row in study["sent"])
    print_table(["round", "what left", "messages", "size"], rows)
    for reply in study.get("replies", ()):
        print(one_line(f"\n{_when(reply['time'])}, round {reply['round']}: {reply['what']}"))
        for name, value in flatten(reply["numbers"] or {"numbers": "their file is missing, or has been changed"}):
            print(f"  {name}: {json.dumps(value)}")
    print()


def print_audit(audit: dict[str, Any]) -> None:
    for study in audit["studies"]:
        _print_study(study)
    print(one_line(f"Log: {audit['log']}, {audit['lines']} lines."))
    if audit["torn"]:
        print(f"{len(audit['torn'])} more cannot be read, as after a full disk; the first is line {audit['torn'][0]}.")
    for each in audit["breaks"][:10]:
        print(one_line(f"The chain of hashes is BROKEN: {each}."))
    if audit["intact"] and audit["head"]:
        print(f"The chain of hashes is intact. Keep its end elsewhere, for --expect: {audit['head']}")
    elif audit["intact"]:
        print("It was written before 0.3, so it has no chain of hashes to check.")
