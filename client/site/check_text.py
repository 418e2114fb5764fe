"""The summary of `flwr-client check`, for a person to read."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from cxrfed.client.labels.headers import named
from cxrfed.client.labels.inventory import Problem, by_cause
from cxrfed.client.labels.reading import UNKNOWN_LABEL
from cxrfed.client.labels.words import quoted
from cxrfed.client.site.site import WORDS_SHOWN
from cxrfed.common.fields import SPLITS
from cxrfed.common.terminal import one_line, print_table

_EXAMPLES = 10
_GAPS_SHOWN = 15


def print_summary(summary: dict[str, Any], site: str) -> None:
    counted = f"{summary['usable']} usable films of {summary['patients']} patients"
    counted += f" in the data set {summary['dataset']}" if summary["dataset"] else ""
    print(counted if summary["policy"] else one_line(f"The films in {site} were not counted. See the problem below."))
    if summary["usable"]:
        others = ["absent", "unknown"] if summary["findings"] else []
        print_table(
            ["films (patients)", *SPLITS, *others], (_counts(summary, name, others) for name in summary["classes"])
        )
    for line in _lines(summary):
        print(one_line(line))


def _counts(summary: dict[str, Any], name: str, others: list[str]) -> list[str]:
    by_split = ("{films} ({patients})".format(**summary["splits"][split][name]) for split in SPLITS)
    return [name, *by_split, *(str(summary["findings"].get(name, {}).get(other, "")) for other in others)]


def _counted(words: dict[str, int]) -> str:
    shown = [f"{quoted(word)} ({count:,})" for word, count in list(words.items())[:WORDS_SHOWN]]
    return ", ".join(shown) + (f", and {len(words) - len(shown):,} more in --json" if len(words) > len(shown) else "")


def _sheet(sheet: dict[str, Any]) -> str:
    if "rows" not in sheet:
        return f"The splits are from {sheet['file']}."
    parts = [f"{column} from {quoted(name)}" for column, name in sheet.get("columns", {}).items()]
    parts += [f"{what}: {named(sheet[what])}" for what in ("findings", "unused") if sheet.get(what)]
    return "; ".join([f"Read {sheet['file']}, {sheet['rows']:,} rows", *parts]) + "."


def _policy(policy: dict[str, Any]) -> Iterator[str]:
    fewest, limit = policy["min_contributors"], policy["epsilon_limit"]
    yield "The policy in force, which `policy:` in site.yaml changes:"
    yield f"  No count or result covers fewer than {policy['min_patients']} patients (min_patients)."
    if fewest == 1:
        yield "  Your update is sent even if no other hospital's hides it (allow_unhidden_parts)."
    else:
        yield f"  A secure sum hides your update among at least {fewest} contributors (min_contributors)."
    unmasked = "refused" if policy["refuses_unmasked"] else "allowed"
    yield f"  Training without secure aggregation, or alone, is {unmasked} (allow_unmasked_updates)."
    without_dp = "refused" if policy["require_dp"] or limit else "allowed"
    yield f"  Runs without differential privacy are {without_dp} (require_dp)."
    yield f"  ε is at most {policy['max_run_epsilon']:g} for one run" + (f", and {limit:g} in all." if limit else ".")
    studies = "wait for your approval" if policy["approve_studies"] else "are joined without your approval"
    yield f"  Studies {studies} (approve_studies)."
    if limits := [f"{key}: {policy[key]}" for key in ("models", "max_side", "max_epochs") if policy[key] is not None]:
        yield f"  Other limits: {'; '.join(limits)}."


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    yield "Checked against `{options}`, from {from}.".format_map(summary["task"])
    if summary["task"]["from"] == "the default":
        yield "  If the study has another task, add its --task, or the coordinator's --kit."
    yield from map(_sheet, summary["sheets"][:_EXAMPLES])
    if summary["corrected"]:
        yield f"{summary['corrected']:,} films have their labels from `corrections:`."
    for pattern, words in summary["patterns"].items():
        yield f"The pattern {pattern!r} took {_counted(words) or 'no word'}."
    for why, count in Counter(finding["why"] for finding in summary["skipped"]).items():
        yield f"skipped {count}: {why}"
    if left_out := summary["not_frontal"]:
        counts = ", ".join(f"{label} {count}" for label, count in left_out["classes"].items())
        yield (f"Labelled films left out as not frontal chest films: {counts}. See them in {left_out['contact_sheet']}")
        yield "To use some after all, list them under `keep:` in site.yaml; to use all, set `judge_pictures: false`."
    if summary["by_date"]:
        yield from _pairing(summary["by_date"])
    for name, dataset in summary["datasets"].items():
        outside = ", ".join(f"{count:,} with {why}" for why, count in dataset["outside"].items()) or "none"
        inside = "{films:,} films of {patients:,} patients".format_map(dataset)
        yield f"Data set {name} ({dataset['filter']}): {inside}. Outside it: {outside}."
    if summary["opt_out"]:
        yield from _opt_out(summary["opt_out"])
    if summary["policy"]:
        yield from _policy(summary["policy"])
    for warning in summary["warnings"]:
        yield f"warning: {warning}"
    yield from _problems(summary)
    if "connection" in summary:
        yield f"Connection: {summary['connection']['why']}"


def _gaps(films: dict[int, int]) -> str:
    shown = sorted(sorted(films, key=abs)[:_GAPS_SHOWN])
    further = sum(films.values()) - sum(films[days] for days in shown)
    counts = [f"{days:+} days: {films[days]}" if days else f"same day: {films[days]}" for days in shown]
    return ", ".join(counts) + (f", further: {further}" if further else "")


def _pairing(pairing: dict[str, Any]) -> Iterator[str]:
    yield (
        "By patient and date, within {match_days} days: {films_labelled} films labelled, {films_without_result} "
        "without a result, {films_disagreeing} with results that disagree; {results_without_film} of {results} "
        "results without a film."
    ).format(**pairing)
    if pairing["gaps"]:
        yield f"  From study to result, in labelled films: {_gaps(pairing['gaps'])}"
    if pairing["missed_gaps"]:
        yield f"  To the nearest result, in films without one: {_gaps(pairing['missed_gaps'])}"
    if pairing["films_disagreeing"]:
        yield "  `prefer:` in site.yaml says which result wins: nearest, earliest, latest, or a label."


def _opt_out(opt_out: dict[str, Any]) -> Iterator[str]:
    yield "Opt-out: {listed} patients listed; {patients} of them have files here ({files}), none in use.".format(
        **opt_out
    )
    for run, patients in opt_out["earlier_runs"].items():
        counts = ", ".join(f"{count} in {split}" for split, count in patients.items() if count)
        yield f"  The earlier run {run} used patients who are now listed: {counts}."


def _problems(summary: dict[str, Any]) -> Iterator[str]:
    problems = [Problem(**problem) for problem in summary["problems"]]
    for cause, group in by_cause(problems).items():
        yield f"{cause[0].upper()}{cause[1:]}: {len(group)}" + (" (stops training)" if group[0].stops_training else "")
        if cause == UNKNOWN_LABEL:
            yield (f"  problem: the task does not know {_counted(summary['unknown_labels'])}, as for {group[0].file}.")
            yield f"  {summary['advice']}"
            continue
        # One example of each wording comes first.
        distinct = {problem.why.partition(": ")[2] or problem.why: problem for problem in reversed(group)}
        examples = list(dict.fromkeys([*reversed(distinct.values()), *group[:_EXAMPLES]]))[:_EXAMPLES]
        for problem in examples:
            yield f"  problem: {'this site' if problem.file == '.' else f'{problem.file}:'} {problem.why}"
        if len(group) > len(examples):
            yield f"  and {len(group) - len(examples)} more, which --json lists."
    stopping = sum(problem.stops_training for problem in problems)
    yield f"Problems: {len(problems)}, of which {stopping} stop training."
    if stopping and summary["usable"] and not summary["fitting_tasks"]:
        yield "Correct them, or put `leave_out_bad_rows: true` in site.yaml to train without those films."
