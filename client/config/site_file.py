"""`site.yaml`: where a hospital's films and labels are, how to read them, and what the coordinator may ask."""

import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import Field, ValidationError

from cxrfed.client.config.datasets import DataSet
from cxrfed.client.config.listen_settings import ListenSettings, ResultsSettings
from cxrfed.client.config.pacs_settings import Names, PacsSettings
from cxrfed.client.config.policy import Policy
from cxrfed.common.complaints import complaints
from cxrfed.common.errors import InputError
from cxrfed.common.fields import MAX_DATASETS, Checked, DataSetName
from cxrfed.common.storage import type_adapter
from cxrfed.common.text_yaml import parse_yaml

Column = Literal[
    "file", "accession", "uid", "label", "reader", "patient_id", "date", "split", "view", "modality", "sex", "age",
    "group",
]  # fmt: skip
Split = Literal["train", "val", "test"]
Pattern = Literal["film", "patient_cell", "study", "patient_id", "split", "date"]
DateOrder = Literal["dmy", "mdy", "ymd"]
_NAMES = ("site.yaml", "site.yml", "site.yaml.txt")
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class SiteFile(Checked):
    """The keys of site.yaml, which docs/data.md lists."""

    format: Annotated[int, Field(ge=1, le=1)] = 1
    films: str = "."
    pacs: PacsSettings | None = None
    listen: ListenSettings | None = None
    results: ResultsSettings | None = None
    exclude: Names = ()
    keep: Names = ()
    judge_pictures: bool = True

    sheet: Names = ()
    corrections: str | None = None
    encoding: str | None = None
    columns: dict[Column, str | tuple[str, ...]] = field(default_factory=dict)
    only: dict[str, Names] = field(default_factory=dict)
    patterns: dict[Pattern, str] = field(default_factory=dict)
    label: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    findings: Names = ()
    unlisted: Literal["absent", "unknown"] | None = None
    separator: str = "|"
    several_rows_per_film: bool = False
    leave_out_bad_rows: bool = False

    match_days: Annotated[int, Field(ge=0, le=3650)] = 3
    date_order: DateOrder | None = None
    time_zone: str | None = None
    prefer: str | None = None

    splits: dict[str, Literal[Split, "draw"]] = field(default_factory=dict)
    split_lists: dict[Split, Names] = field(default_factory=dict)
    split_table: str | None = None
    keep_splits: bool = True
    trust_sheet_ids: bool = False
    one_film_per_patient: bool = False
    opt_out: str | None = None
    opt_out_by_number: bool = False
    opt_out_differs: dict[str, Names] = field(default_factory=dict)
    datasets: Annotated[dict[DataSetName, DataSet], Field(max_length=MAX_DATASETS)] = field(default_factory=dict)
    policy: Policy = field(default_factory=Policy)

    def __post_init__(self) -> None:
        try:
            b"text".decode(self.encoding or "utf-8", "ignore")
        except (LookupError, ValueError):
            raise ValueError("encoding: unknown; use a name such as cp1252 or gb18030") from None
        try:
            ZoneInfo(self.time_zone) if self.time_zone else None
        except (LookupError, ValueError, OSError):
            raise ValueError("time_zone: unknown; use a name such as Europe/Berlin or America/New_York") from None
        for column, name in self.columns.items():
            if not name or (column != "label" and not isinstance(name, str)):
                raise ValueError(f"columns.{column}: name one column; only `label` takes a list")
        if self.pacs and self.films != ".":
            raise ValueError("films: and pacs: both say where the films are; keep one")
        if self.label and "label" in self.columns:
            raise ValueError("label: gives every film one label, so remove it or columns.label")
        for key, pattern in self.patterns.items():
            try:
                re.compile(pattern)
            except (re.error, RecursionError, OverflowError):
                raise ValueError(
                    f"patterns.{key}: is not a regular expression; write one such as 'person\\d+'"
                ) from None

    def extract(self, key: Pattern, text: str) -> str:
        """What the pattern's first matching group, or else the whole pattern, finds in the text."""
        match = re.search(self.patterns[key], text) if key in self.patterns else None
        if not match:
            return ""
        return next((group for group in match.groups() if group), match[0])


def find_site_file(site: Path) -> Path | None:
    if not os.path.isdir(site):
        raise InputError(f"{site}: does not exist, or is not a folder. Give the folder with the films and labels.")
    try:
        found = sorted(site / name for name in os.listdir(site) if name.lower() in _NAMES)
    except OSError as error:
        raise InputError(f"{site}: cannot be read ({error.strerror}). Check its permissions.") from error
    if len(found) > 1:
        raise InputError(f"{found[0]}: the folder also has {found[1].name}. Keep one, and name it site.yaml.")
    return found[0] if found else None


def read_site_file(site: Path) -> SiteFile:
    if not (path := find_site_file(site)):
        return SiteFile()
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path}: is over 1 MB. Keep labels in a sheet, not in this file.")
        return type_adapter(SiteFile).validate_python(parse_yaml(path.read_bytes(), path) or {})
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from error
    except ValidationError as error:
        groups = {"": SiteFile, "policy.": Policy, "pacs.": PacsSettings}
        groups |= {"listen.": ListenSettings, "results.": ResultsSettings}
        known = [group + each.name.rstrip("_") for group, kind in groups.items() for each in fields(kind)]
        raise InputError(*(f"{path}: {line}" for line in complaints(error, known))) from error


def named_path(site: Path, name: str) -> Path:
    """A path in site.yaml, which starts at the site's folder. An unknown `~user` stays as it is, and so is missing."""
    return site / os.path.expanduser(name.replace("\0", "").replace("\\", "/"))
