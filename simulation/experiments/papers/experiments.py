"""What each paper ran and found, from configs/experiment, and how a run departs from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import yaml
from pydantic import TypeAdapter

from cxrfed.common.config.settings import OPERATIONAL, Reproduction
from cxrfed.common.errors import InputError
from cxrfed.common.parsing.loading import CONFIGS, flatten, parse_settings
from cxrfed.common.storage import to_plain

_NO_DEPARTURE = OPERATIONAL | {"data", "external", "paper", "table", "seed"}


@dataclass(frozen=True)
class PaperRow:
    name: str
    published: tuple[float, ...]
    settings: tuple[str, ...] = ()
    quoted: bool = False  # other people's model, which is not run
    departure: str | None = None


@dataclass(frozen=True)
class PaperTable:
    title: str
    rows: dict[str, PaperRow]
    test_films: dict[str, int] | None = None


@dataclass(frozen=True)
class Paper:
    title: str
    settings: tuple[str, ...]
    training_films: dict[str, int]
    test_films: dict[str, int]
    departures: tuple[str, ...]
    tables: dict[str, PaperTable]


def read_paper(name: str) -> Paper:
    return TypeAdapter(Paper).validate_python(yaml.safe_load((CONFIGS / "experiment" / f"{name}.yaml").read_bytes()))


def chosen_table(paper: Paper, settings: Reproduction) -> PaperTable:
    """With only the rows that were asked for."""
    key = settings.table or (next(iter(paper.tables)) if len(paper.tables) == 1 else None)
    if key not in paper.tables:
        raise InputError(f"table={settings.table or ''}: choose one of {', '.join(paper.tables)}.")
    table = paper.tables[key]
    if unknown := set(settings.rows or ()) - table.rows.keys():
        raise InputError(f"rows: {unknown.pop()} is not in this table. Choose from {', '.join(table.rows)}.")
    return PaperTable(table.title, {key: table.rows[key] for key in settings.rows or table.rows}, table.test_films)


def row_settings(paper: Paper, row: PaperRow, words: Sequence[str]) -> tuple[Reproduction, list[str]]:
    """The paper's settings under the user's, and each difference between the two."""
    theirs, ours = (parse_settings(Reproduction, [*paper.settings, *row.settings, *more]) for more in ([], words))
    before, after = (dict(flatten(to_plain(each))) for each in (theirs, ours))
    changes = [
        f"{key} is {after[key]}, not {'unset' if value is None else value}."
        for key, value in before.items()
        if after[key] != value and key not in _NO_DEPARTURE
    ]
    return ours, changes + ([row.departure] if row.departure else [])


def data_departure(role: str, ours: dict[str, int], theirs: dict[str, int]) -> list[str]:
    def described(films: dict[str, int]) -> str:
        return f"{sum(films.values()):,} films ({', '.join(f'{name} {count:,}' for name, count in films.items())})"

    return [] if ours == theirs else [f"{role} {described(ours)}; the paper's has {described(theirs)}."]
