"""Reading a site's sheet, and writing a site that holds some of its rows."""

import csv
import shutil
from pathlib import Path

from PIL import Image

Rows = list[dict[str, str]]


def read_sheet(file: Path) -> Rows:
    with file.open(newline="") as sheet:
        return list(csv.DictReader(sheet))


def write_site(site: Path, rows: Rows, folder: Path, size: tuple[int, int] | None = None) -> Path:
    for row in rows:
        (folder / row["file"]).parent.mkdir(parents=True, exist_ok=True)
        if size:
            Image.open(site / row["file"]).resize(size, Image.Resampling.BICUBIC).save(folder / row["file"], quality=95)
        else:
            shutil.copyfile(site / row["file"], folder / row["file"])
    with (folder / "labels.csv").open("w", newline="") as sheet:
        writer = csv.DictWriter(sheet, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return folder
