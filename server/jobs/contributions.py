"""Who contributed to which round, from the run's records."""

from itertools import groupby

from cxrfed.common.records.metadata import Contribution, fitting
from cxrfed.server.jobs.checkpoint import RunHistory


def _spans(numbers: list[int]) -> str:
    """Rising numbers, with each unbroken run given by its ends."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def contributions(history: RunHistory) -> dict[str, Contribution]:
    """For every site that offered training films, missed a round or left."""
    names = {name for name, description in history.descriptions.items() if description.trains}
    names |= {name for line in history.rounds for name in (*line["sites"], *line["missed"])}
    names |= {event.site for event in history.withdrawals}
    found = {}
    for name in sorted(names):
        rounds = [line["round"] for line in history.rounds if name in line["sites"]]
        missed = [line["round"] for line in history.rounds if name in line["missed"] and name not in line["sites"]]
        events = [
            f"{event.why} {f'after round {event.round}' if event.round else 'before the first round'}"
            for event in history.withdrawals
            if event.site == name
        ]
        in_kept_model = bool(rounds) and rounds[0] <= history.kept_round
        found[name] = Contribution(
            fitting(_spans(rounds)), fitting(_spans(missed)), in_kept_model, fitting("; ".join(events))
        )
    return found
