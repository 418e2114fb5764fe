"""Which of a site's films are in each of its data sets."""

import datetime
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from cxrfed.client.config.datasets import DataSet
from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.images.demographics import read_age, read_sex
from cxrfed.client.images.film import frontal_view
from cxrfed.client.labels.dates import AmbiguousDates, read_date, read_dates
from cxrfed.client.labels.headers import DATE_CELL, column_key
from cxrfed.client.labels.inventory import Film
from cxrfed.client.labels.words import word_filter
from cxrfed.common.errors import InputError


class UnknownDataSet(InputError):
    pass


def find_dataset(folder: Path, site_file: SiteFile, name: str) -> DataSet:
    if name not in site_file.datasets:
        offered = f"It has {', '.join(site_file.datasets)}." if site_file.datasets else "It has none."
        raise UnknownDataSet(f"{folder / 'site.yaml'}: has no data set {name} under `datasets:`. {offered}")
    return site_file.datasets[name]


def study_days(folder: Path, site_file: SiteFile, films: Sequence[Film]) -> list[datetime.date | None]:
    """From the header, or else the path or the sheet."""
    days = [read_date(film.entry.header.study_date) if film.entry.header.study_date else None for film in films]
    written = [
        "" if day else site_file.extract("date", film.entry.name) or film.row.cells.get(DATE_CELL, "")
        for film, day in zip(films, days)
    ]
    try:
        read = read_dates(written, site_file.date_order)
    except AmbiguousDates as error:
        raise InputError(f"{folder}: {error}") from None
    return [day or (read[text].day if text in read else film.row.day) for film, day, text in zip(films, days, written)]


def why_outside(folder: Path, site_file: SiteFile, dataset: DataSet, films: Sequence[Film]) -> list[str]:
    """For each film: the first key that it does not fit, or nothing if it is in the data set."""
    days = study_days(folder, site_file, films) if dataset.date else [None] * len(films)
    columns = {
        column: (column_key(column), [cache(word_filter(each)) for each in values])
        for column, values in dataset.only.items()
    }

    def why(film: Film, day: datetime.date | None) -> str:
        header, fits = film.entry.header, {}
        if dataset.age:
            age = film.age if (own := read_age(header.age)) is None else own
            fits["age"] = None if age is None else dataset.ages[0] <= age < dataset.ages[1]
        if dataset.sex:
            fits["sex"] = sex in dataset.sexes if (sex := read_sex(header.sex) or read_sex(film.sex)) else None
        if dataset.view:
            fits["view"] = (
                view in dataset.views if (view := frontal_view(header.view) or frontal_view(film.row.view)) else None
            )
        if dataset.date:
            fits["date"] = dataset.days[0] <= day <= dataset.days[1] if day else None
        for column, (key, choices) in columns.items():
            fits[column] = any(choice(film.row.cells[key]) for choice in choices) if key in film.row.cells else None
        return next((f"{'no' if fit is None else 'another'} {key}" for key, fit in fits.items() if not fit), "")

    return list(map(why, films, days))


def summarise_dataset(dataset: DataSet, films: Sequence[Film], reasons: Sequence[str]) -> dict[str, object]:
    inside = [film for film, why in zip(films, reasons) if not why]
    return {
        "filter": str(dataset),
        "films": len(inside),
        "patients": len({film.person for film in inside}),
        "outside": dict(Counter(filter(None, reasons)).most_common()),
    }
