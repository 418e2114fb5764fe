"""Sex and age as sheets and DICOM headers write them. They serve only a hospital's own report."""

import re
from functools import lru_cache

_SEXES = {"f": "female", "female": "female", "m": "male", "male": "male", "o": "other", "other": "other"}
_AGE = re.compile(
    r"(\d{1,3}(?:[.,]\d+)?(?:e[+-]?\d{1,2})?)\s*(d|days?|w|weeks?|m|months?|y|yrs?|years?)?", re.IGNORECASE
)
_IN_A_YEAR = {"d": 365.25, "w": 52.18, "m": 12, "y": 1}
_OLDEST = 125


def read_sex(text: str) -> str:
    """Other words and codes stay as they are, and form groups of their own."""
    word = text.casefold().rstrip(".")
    return "" if word in ("u", "unknown", "na", "n/a", "nan", "-", "?") else _SEXES.get(word, word)


@lru_cache(1024)
def read_age(text: str) -> float | None:
    """In years; None if it is no age."""
    if not (match := _AGE.fullmatch(text)):
        return None
    years = float(match[1].replace(",", ".")) / _IN_A_YEAR[(match[2] or "y")[0].lower()]
    return years if years <= _OLDEST else None


def age_between(born: str, studied: str) -> str:
    """From two DICOM dates."""
    dated = all(re.fullmatch(r"\d{8}", date, re.ASCII) for date in (born, studied))
    return str((int(studied) - int(born)) // 10_000) if dated else ""
