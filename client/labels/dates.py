"""Dates as Excel and laboratories write them. The order of day and month is never guessed."""

import re
from collections.abc import Iterable
from datetime import date, timedelta
from typing import get_args

from cxrfed.client.config.site_file import DateOrder

_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)
_TIME = re.compile(r"(?:t|[\s,:_]+)\d{1,2}(?:[:h]\d\d|\s?[ap]m).*|(?<=\d{4})\s+\d{1,2}\.\d\d(?:\.\d\d)?$")
# HL7 and DICOM: YYYYMMDD, perhaps with a time and a zone.
_COMPACT = re.compile(r"(\d{8})(?:[t ]?\d{2,6})?(?:\.\d+)?(?:z|[+-]\d{4})?")
_SERIAL = re.compile(r"([2-7]\d{4})(?:[.,]\d+)?")
_EXCEL_EPOCH = date(1899, 12, 30)
# How the months begin in English, German, French, Spanish and Italian.
_MONTHS = (
    *(("jan", "jän", "ene", "gen"), ("feb", "fév", "fev"), ("mar", "mär", "mrz"), ("apr", "avr", "abr")),
    *(("may", "mai", "mag"), ("jun", "juin", "giu"), ("jul", "juil", "lug"), ("aug", "aoû", "aou", "ago")),
    *(("sep", "set"), ("oct", "okt", "ott"), ("nov",), ("dec", "dez", "déc", "dic")),
)
_FIRST_YEAR, _LAST_YEAR = 1900, 2100


class AmbiguousDates(Exception):
    """The message says why a column's days and months cannot be told apart, and what settles it."""


def _date(year: str, month: str | int, day: str) -> date | None:
    if len(year) not in (2, 4) or len(day) > 2 or len(str(month)) > 2:
        return None
    number = int(year)
    if len(year) == 2:
        number += 2000 if number < 69 else 1900  # as POSIX has it
    try:
        return date(number, int(month), int(day)) if _FIRST_YEAR <= number <= _LAST_YEAR else None
    except ValueError:
        return None


def _readings(text: str) -> dict[DateOrder, date]:
    """The day that a text without a time means under each order that makes sense of it."""
    found: dict[DateOrder, date | None] = {}
    numbers = re.findall(r"\d+", text, re.ASCII)
    words = re.findall(r"[^\W\d_]+", text)
    months = [number for word in words for number, starts in enumerate(_MONTHS, 1) if word.startswith(starts)]
    if serial := _SERIAL.fullmatch(text):
        found = dict.fromkeys(_ORDERS, _EXCEL_EPOCH + timedelta(int(serial[1])))
    elif compact := _COMPACT.fullmatch(text):
        digits = compact[1]
        found = dict.fromkeys(_ORDERS, _date(digits[:4], digits[4:6], digits[6:]))
        if not found["ymd"]:
            found = {
                "dmy": _date(digits[4:], digits[2:4], digits[:2]),
                "mdy": _date(digits[4:], digits[:2], digits[2:4]),
            }
    elif months and len(numbers) == 2:
        day, year = sorted(numbers, key=lambda number: len(number) == 4)
        found = dict.fromkeys(_ORDERS, _date(year, months[-1], day))
    elif len(numbers) == 3 and len(numbers[0]) == 4:
        found = dict.fromkeys(_ORDERS, _date(*numbers))
    elif len(numbers) == 3:
        first, second, third = numbers
        found = {"dmy": _date(third, second, first), "mdy": _date(third, first, second), "ymd": _date(*numbers)}
    return {order: day for order, day in found.items() if day}


def read_date(text: str, order: DateOrder | None = None) -> date | None:
    """None if the text is no date, or could be two."""
    readings = _readings(_TIME.sub("", text.casefold()))
    if order:
        return readings.get(order)
    return next(iter(readings.values())) if len(set(readings.values())) == 1 else None


def read_dates(texts: Iterable[str], order: DateOrder | None) -> dict[str, date]:
    """The day of each text that is a date. Without `order`, the column as a whole must leave only one reading."""
    days = {text: _TIME.sub("", text.casefold()) for text in texts}
    readings = {day: found for day in dict.fromkeys(days.values()) if (found := _readings(day))}
    order = order or _only_order(readings)
    return {text: readings[day][order] for text, day in days.items() if order in readings.get(day, ())}


def _only_order(readings: dict[str, dict[DateOrder, date]]) -> DateOrder:
    possible = [order for order in _ORDERS if all(order in found for found in readings.values())]
    # A short year comes first only with hyphens, as in ISO 8601.
    if len(possible) > 1 and not any(re.fullmatch(r"\d\d-\d\d-\d\d", text) for text in readings):
        possible = [order for order in possible if order != "ymd"]
    if not possible:
        day_first, month_first = (
            next(text for text, found in readings.items() if other not in found) for other in ("mdy", "dmy")
        )
        raise AmbiguousDates(
            f"writes its dates in different orders ({day_first} and {month_first}). Export them as 2021-03-31, or "
            "set `date_order:` in site.yaml to list the rows that do not fit."
        )
    for text, found in readings.items():
        days = [str(day) for day in dict.fromkeys(found[order] for order in possible)]
        if len(days) > 1:
            raise AmbiguousDates(
                f"has dates whose day and month cannot be told apart: {text} may be {' or '.join(days)}. Set "
                f"`date_order:` in site.yaml to {' or '.join(possible)}."
            )
    _refuse_half_converted(readings, possible[0])
    return possible[0]


def _refuse_half_converted(readings: dict[str, dict[DateOrder, date]], order: DateOrder) -> None:
    """Excel, set to the other order, swaps day and month where it can, and leaves the other dates as text."""
    converted = [found[order].day for found in readings.values() if len(found) == 3 and len(set(found.values())) == 1]
    left = [found[order].day for found in readings.values() if len(found) < 3 or len(set(found.values())) > 1]
    as_text = [text for text in readings if re.fullmatch(r"\d\d?\D\d\d?\D\d+", text)]
    if converted and left and len(as_text) == len(left) and max(converted) <= 12 < min(left):
        raise AmbiguousDates(
            f"mixes true dates, all before the 13th, with text such as {as_text[0]}, so Excel may have swapped days "
            "and months. Export it again, or set `date_order:` in site.yaml if the dates are right."
        )
