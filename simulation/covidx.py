"""COVIDx as it is published: lists that name films in other people's collections."""

import re
from collections import defaultdict
from pathlib import Path, PurePath

from cxrfed.client.config.site_file import named_path, read_site_file
from cxrfed.client.images.file_tree import list_files
from cxrfed.client.labels.sheets import is_covidx_list, read_sheet
from cxrfed.client.labels.sources import find_sheets
from cxrfed.client.labels.vocabulary import Vocabulary
from cxrfed.common.errors import InputError
from cxrfed.common.task.task import Task

_SOURCES = {
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\.png": "kaggle.com/c/rsna-pneumonia-detection-challenge",
    r"COVID-\d{5}\w?\..*": "github.com/agchung/Figure1-COVID-chestxray-dataset",
    r"(CR|DX)\.1\.2\..*": "github.com/agchung/Actualmed-COVID-chestxray-dataset",
    r"COVID(-19)? ?\(\d+\)\..*": "kaggle.com/tawsifurrahman/covid19-radiography-database",
    r"MIDRC-RICORD.*": "The Cancer Imaging Archive's RICORD-1c, named by COVID-Net's create_ricord_dataset",
    r".*": "github.com/ieee8023/covid-chestxray-dataset",
}


def require_sources(folder: Path, task: Task) -> None:
    """Before any film is decoded, say which collections a COVIDx list still needs."""
    site_file = read_site_file(folder)
    lists = list(filter(is_covidx_list, find_sheets(folder, site_file, Vocabulary(site_file, task)).sheets))
    root = named_path(folder, site_file.films)
    if not lists or not root.is_dir() or site_file.leave_out_bad_rows:
        return
    present, missing = {PurePath(name).stem.casefold() for name in list_files(root).names}, defaultdict(list)
    for row in (row for sheet in lists for row in read_sheet(sheet, site_file)):
        if row.file and PurePath(row.file).stem.casefold() not in present:
            missing[next(where for form, where in _SOURCES.items() if re.fullmatch(form, row.file))].append(row.file)
    if missing:
        raise InputError(
            *(
                f"{root}: lacks {len(files):,} films, such as {files[0]}, published at {where}"
                for where, files in missing.items()
            ),
            f"Put those downloads anywhere under {root}, as they come, or add leave_out_bad_rows=true to do without.",
        )
