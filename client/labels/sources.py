"""Which files of a site hold its labels and splits."""

import contextlib
import glob
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from cxrfed.client.config.site_file import SiteFile, named_path
from cxrfed.client.labels.corrections import corrections_sheet
from cxrfed.client.labels.headers import find_header
from cxrfed.client.labels.packed import is_table, plain_name, tables_in
from cxrfed.client.labels.sheets import LIST_NAME, is_covidx_list, why_no_labels
from cxrfed.client.labels.vocabulary import Vocabulary
from cxrfed.common.errors import InputError

_MOST_ARCHIVES = 10  # more than these are one for each study
_EXAMPLES = 10


@dataclass(frozen=True)
class Sources:
    """No sheet means that the folders name the labels."""

    sheets: list[Path] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)  # tables that were there, but not chosen


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(child for child in folder.iterdir() if not child.name.startswith((".", "~$")))
    except OSError:
        return []  # listing the films reports it


def _named(site: Path, name: str) -> list[Path]:
    """A name with `*` in it stands for all the files that fit. One that fits none is reported as missing."""
    path = named_path(site, name)
    pattern = glob.escape(str(path)).replace("[*]", "*")
    return [Path(found) for found in sorted(glob.glob(pattern))] or [path]


def folders_name_labels(root: Path, vocabulary: Vocabulary) -> bool:
    for folder in filter(os.path.isdir, _children(root)):
        inner = _children(folder) if vocabulary.split(folder.name) else []
        for names in ([folder.name], *([folder.name, child.name] for child in inner if os.path.isdir(child))):
            label, _ = vocabulary.folder_meaning(names)
            if label and vocabulary.knows(label):
                return True
    return False


def find_sheets(site: Path, site_file: SiteFile, vocabulary: Vocabulary) -> Sources:
    corrections = corrections_sheet(site, site_file)
    if site_file.sheet:
        paths = dict.fromkeys(path for name in site_file.sheet for path in _named(site, name))
        return Sources([path for path in paths if path != corrections])
    opt_out = site_file.opt_out and named_path(site, site_file.opt_out)
    children = _children(site)
    files = [file for file in children if os.path.isfile(file) and file not in (opt_out, corrections)]
    if named := [file for file in files if re.fullmatch(r"labels\.(csv|tsv|txt|xlsx?)", plain_name(file).name.lower())]:
        return Sources(_only_one(site, named))
    if lists := [file for file in files if is_covidx_list(file)]:
        one_for_each_split = len({file.name[:3].lower() for file in lists}) == len(lists)
        return Sources(lists if one_for_each_split else _only_one(site, lists))

    tables = [file for file in files if is_table(file)] or _in_archives(files)
    if not tables:
        return Sources()
    if site_file.columns.keys() - {"group"}:
        by_folder = False
    else:
        by_folder = folders_name_labels(named_path(site, site_file.films), vocabulary)
    if len(tables) == 1 and not by_folder and not site_file.label:
        return Sources(tables)
    why_not = [why_no_labels(table, vocabulary) for table in tables]
    usable = [table for table, why in zip(tables, why_not) if not why]
    has_class_folders = by_folder and site_file.films == "." and sum(map(os.path.isdir, children)) > 1
    if (has_class_folders and not site_file.columns) or (not usable and (by_folder or site_file.label)):
        return Sources(passed_over=usable)
    if not usable:
        raise InputError(
            f"{site}: has no labels that can be read, since none of its tables ({_listed(tables)}) has a header that "
            "cxrfed knows. Name the right one as `sheet:` in site.yaml, and its columns under `columns:`.",
            *why_not[:_EXAMPLES],
        )
    # What `read-reports` wrote outranks the reports beside it.
    results = [table for table in usable if _has_sentences(table, vocabulary)]
    return Sources(_only_one(site, results or usable))


def receipt_of(sheet: Path) -> Path:
    """Holds the hash of what `read-reports` wrote, so that a radiologist's corrections are never overwritten."""
    return sheet.parent / f".{sheet.name}.sha256"


def _has_sentences(table: Path, vocabulary: Vocabulary) -> bool:
    _, header = find_header(table, vocabulary)
    return any(f"{finding}_sentence" in header.cells for finding in header.findings)


def _in_archives(files: list[Path]) -> list[Path]:
    archives, tables = [file for file in files if file.suffix.lower() == ".zip"], []
    for archive in archives if len(archives) <= _MOST_ARCHIVES else ():
        with contextlib.suppress(InputError):  # listing the films reports it
            tables += tables_in(archive)
    return tables


def _listed(files: list[Path]) -> str:
    return ", ".join(file.name for file in files[:_EXAMPLES]) + (", ..." if len(files) > _EXAMPLES else "")


def _only_one(site: Path, sheets: list[Path]) -> list[Path]:
    if len(sheets) > 1:
        raise InputError(
            f"{site}: has several label sheets ({_listed(sheets)}). Name the right one as `sheet:` in site.yaml."
        )
    return sheets


def find_split_tables(site: Path, vocabulary: Vocabulary, sheets: list[Path]) -> tuple[list[Path], list[Path]]:
    """The tables that give each film's split, and those that could but do not say so by their names."""
    if vocabulary.site_file.split_table:
        return _named(site, vocabulary.site_file.split_table), []
    found = []
    for file in _children(site):
        if is_table(file) and file not in (*sheets, corrections_sheet(site, vocabulary.site_file)):
            with contextlib.suppress(InputError):
                find_header(file, vocabulary, of_splits=True)
                found.append(file)
    named = [file for file in found if "split" in file.name.lower()]
    return (named, []) if len(named) == 1 else ([], found)


def find_split_lists(site: Path, site_file: SiteFile, sheets: list[Path]) -> dict[Path, str]:
    """Files of film names, one a line, with the split of each."""
    if site_file.split_lists:
        named = site_file.split_lists.items()
        return {path: split for split, names in named for name in names for path in _named(site, name)}
    matches = ((file, LIST_NAME.fullmatch(file.name)) for file in _children(site) if file not in sheets)
    return {file: match[1].lower() for file, match in matches if match and not is_covidx_list(file)}
