"""Dates as Excel, databases and laboratories write them. The order of day and month is never guessed."""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import NamedTuple, get_args

from cxrfed.client.config.site_file import DateOrder

_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)
_TIME = re.compile(
    r"(?:(?<=\d)t|[\s,:_]+|(?<=\d{4}-\d\d-\d\d)-)(?P<hour>\d{1,2})"
    r"(?:[:h.](?P<minute>\d\d)(?:[:.]\d\d(?:[.,:]\d+)?)?(?!\d)|(?=\s?[ap]\.?m))\s*(?:(?P<half>[ap])\.?\s?m\b\.?)?"
)
# HL7 and DICOM: YYYYMMDD, perhaps with a time and a zone.
_COMPACT = re.compile(r"(\d{8})(?:[t ]?(\d\d)(\d\d)?\d{0,5})?(?:\.\d+)?(z|[+-]\d{4})?")
_ZONE = re.compile(r"\s*(?:(?:gmt|utc)?([+-])(\d\d?):?(\d\d)?|z\b|(?:etc/)?(?:utc|gmt)\b)")
# Seconds since 1970 in UTC, or their thousandths and so on, for the years 2001 to 2030.
_UNIX = re.compile(r"(?:/date\()?(1[0-8]\d{8})(?:\d{3}){0,3}(?:\.\d+)?(?:(?:[+-]\d{4})?\)/)?")
_SERIAL = re.compile(r"([2-7]\d{4})(?:[.,](\d+))?")
_YEAR_AT_EITHER_END = re.compile(r"^\D*\d\d\W*[^\W\d]+\W*\d\d?\D*$")  # 21-Mar-07
_WIDEST_ZONES = (timedelta(hours=-12), timedelta(hours=14))
_LONGEST = 100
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


class Day(NamedTuple):
    day: date
    others: tuple[date, ...] = ()  # what it may be at the hospital, if its time is in UTC and the zone is not known


class _Written(NamedTuple):
    day: str
    time: timedelta | None = None
    zone: tzinfo | None = None


def _zone(text: str) -> tzinfo | None:
    """None for a name such as CET, which is taken for the hospital's own."""
    if not (zone := _ZONE.match(text)):
        return None
    offset = timedelta(hours=int(zone[2] or 0) % 24, minutes=int(zone[3] or 0) % 60)
    return timezone(-offset if zone[1] == "-" else offset)


def _taken_apart(text: str) -> _Written:
    text = text.casefold().strip() if len(text) <= _LONGEST else ""
    if unix := _UNIX.fullmatch(text):
        days, seconds = divmod(int(unix[1]), 24 * 3600)
        return _Written(str(date(1970, 1, 1) + timedelta(days)), timedelta(seconds=seconds), UTC)
    if serial := _SERIAL.fullmatch(text):
        part = timedelta(float(f"0.{serial[2]}")) if serial[2] else None
        return _Written(str(_EXCEL_EPOCH + timedelta(int(serial[1]))), part)
    if compact := _COMPACT.fullmatch(text):
        time = timedelta(hours=int(compact[2] or 0), minutes=int(compact[3] or 0))
        return _Written(compact[1], time, _zone(compact[4] or "")) if compact[2] else _Written(compact[1])
    for clock in _TIME.finditer(text):
        before, after = text[: clock.start()], text[clock.end() :]
        # Java and `date` put the year last.
        for day in (before, f"{before} {after.rpartition(' ')[2]}"):
            if _readings(day):
                hour = int(clock["hour"]) % 12 + 12 * (clock["half"] == "p") if clock["half"] else int(clock["hour"])
                return _Written(day, timedelta(hours=hour, minutes=int(clock["minute"] or 0)), _zone(after))
    return _Written(text)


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


@lru_cache(maxsize=1 << 14)
def _readings(text: str) -> dict[DateOrder, date]:
    """The day that a text without a time means under each order that makes sense of it."""
    found: dict[DateOrder, date | None] = {}
    numbers = re.findall(r"\d+", text, re.ASCII)
    words = re.findall(r"[^\W\d_]+", text)
    months = [number for word in words for number, starts in enumerate(_MONTHS, 1) if word.startswith(starts)]
    if re.fullmatch(r"\d{8}", digits := text, re.ASCII):
        found = dict.fromkeys(_ORDERS, _date(digits[:4], digits[4:6], digits[6:]))
        if not found["ymd"]:
            found = {
                "dmy": _date(digits[4:], digits[2:4], digits[:2]),
                "mdy": _date(digits[4:], digits[:2], digits[2:4]),
            }
    elif months and len(numbers) == 2:
        day, year = sorted(numbers, key=lambda number: len(number) == 4)
        found = dict.fromkeys(_ORDERS, _date(year, months[-1], day))
        if _YEAR_AT_EITHER_END.search(text):
            found["ymd"] = _date(numbers[0], months[-1], numbers[1])
    elif len(numbers) == 3 and len(numbers[0]) == 4:
        found = dict.fromkeys(_ORDERS, _date(*numbers))
    elif len(numbers) == 3:
        first, second, third = numbers
        found = {"dmy": _date(third, second, first), "mdy": _date(third, first, second), "ymd": _date(*numbers)}
    return {order: day for order, day in found.items() if day}


def read_date(text: str, order: DateOrder | None = None) -> date | None:
    """None if the text is no date, or could be two."""
    readings = _readings(day := _taken_apart(text).day)
    if order or _YEAR_AT_EITHER_END.search(day):
        return readings.get(order or "dmy")
    return next(iter(readings.values())) if len(set(readings.values())) == 1 else None


def read_dates(
    texts: Iterable[str], order: DateOrder | None, zone: tzinfo | None = None, *, in_utc: bool = False
) -> dict[str, Day]:
    """The day, in the hospital's `zone`, of each text that is a date.

    Without `order`, the column as a whole must leave only one reading.
    """
    written = {text: _taken_apart(text) for text in dict.fromkeys(texts)}
    readings = {each.day: found for each in written.values() if (found := _readings(each.day))}
    order = order or _only_order(readings)
    # A column of nothing but midnights holds days, whatever zone a database has put after them.
    has_times = any(each.time for each in written.values())
    days = {}
    for text, each in written.items():
        if day := readings.get(each.day, {}).get(order):
            own_zone = (each.zone or (UTC if in_utc else None)) if has_times and each.time is not None else None
            moment = datetime(day.year, day.month, day.day, tzinfo=own_zone) + (each.time or timedelta())
            if own_zone and zone:
                days[text] = Day(moment.astimezone(zone).date())
            elif own_zone == UTC:
                days[text] = Day(day, tuple(sorted({(moment + offset).date() for offset in _WIDEST_ZONES} - {day})))
            else:
                days[text] = Day(day)
    return days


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
    converted = [found[order].day for found in readings.values() if found.get("dmy") == found.get("mdy")]
    left = [found[order].day for found in readings.values() if found.get("dmy") != found.get("mdy")]
    as_text = [text for text in readings if re.fullmatch(r"\d\d?\D\d\d?\D\d+", text)]
    if converted and left and len(as_text) == len(left) and max(converted) <= 12 < min(left):
        raise AmbiguousDates(
            f"mixes true dates, all before the 13th, with text such as {as_text[0]}, so Excel may have swapped days "
            "and months. Export it again, or set `date_order:` in site.yaml if the dates are right."
        )
