"""Drawn chest films, for trying the product without patients' data.

Pneumonia is one dense patch in a lung. COVID-19 is several faint ones along the outer edges of both.
"""

import csv
import io
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from cxrfed.common.storage import whole_folder

_CLASSES = ("normal", "pneumonia", "covid-19")
SIDE = 128
# Burnt-in marks, as rows and columns. The last two lie between the lungs, where no crop removes them.
MARKS = (np.s_[14:34, 12:18], np.s_[14:34, 110:116], np.s_[30:44, 61:67], np.s_[56:62, 59:69])


@dataclass(frozen=True)
class Scanner:
    gamma: float = 1.0
    blur: float = 0.6
    noise: float = 0.015
    marker: int | None = None  # which of MARKS its films carry


@dataclass(frozen=True)
class PhantomSite:
    patients: tuple[int, int, int]  # normal, pneumonia, covid-19
    scanner: Scanner = Scanner()
    lesions: bool = True


SITES = {
    "phantom-north": PhantomSite((70, 55, 25), Scanner(0.85, 0.5, 0.02, marker=0)),
    "phantom-south": PhantomSite((40, 35, 65), Scanner(1.2, 0.9, 0.01, marker=1)),
    "phantom-east": PhantomSite((55, 55, 0), Scanner(1.0, 0.7, 0.025)),
}
EXTERNAL = {"phantom-elsewhere": PhantomSite((30, 30, 30), Scanner(1.1, 0.6, 0.02))}

# From 5% to 90% COVID-19, each with its own mark and exposure, so that the scanner all but gives the label away.
SKEWED = {
    "covid-05": PhantomSite((250, 225, 25), Scanner(0.75, 0.5, 0.025, marker=0)),
    "covid-25": PhantomSite((80, 70, 50), Scanner(0.9, 0.6, 0.02, marker=2)),
    "covid-60": PhantomSite((40, 40, 120), Scanner(1.15, 0.8, 0.015, marker=1)),
    "covid-90": PhantomSite((25, 25, 450), Scanner(1.35, 1.0, 0.01, marker=3)),
}
# Exposed like the site with most COVID-19, and marked like the one with least.
NEW_SCANNER = {"new-scanner": PhantomSite((100, 100, 100), Scanner(1.3, 0.7, 0.03, marker=0))}


def draw(label: int | None, scanner: Scanner, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The film in 8 bits, and where its lesions are."""
    y, x = (np.arange(SIDE) / SIDE - 0.5 + random.normal(0, 0.012, (2, 1))) * random.uniform(0.95, 1.08)
    y = y[:, None]

    def oval(left: float, top: float, width: float, height: float, edge: float = 8) -> np.ndarray:
        return 1 / (1 + np.exp(np.minimum(edge * (((x - left) / width) ** 2 + ((y - top) / height) ** 2 - 1), 50)))

    heart = oval(0.05, 0.14, random.uniform(0.1, 0.13), 0.12)
    lungs = (oval(-0.19, -0.03, 0.14, 0.29) + oval(0.19, -0.03, 0.14, 0.29)) * (1 - heart)
    ribs = np.sin((y + 0.8 * x**2) * random.uniform(55, 70) + random.uniform(0, 6)) * 0.04
    film = 0.08 + 0.55 * oval(0, 0.05, 0.44, 0.62) - 0.38 * lungs + ribs * lungs + 0.12 * oval(0, 0, 0.035, 0.6)
    film += gaussian_filter(random.normal(0, 0.25, film.shape), 4)

    lesions = np.zeros_like(film)
    if label == 1:
        lesions = oval(random.choice([-0.19, 0.19]), random.uniform(-0.17, 0.08), 0.085, 0.09, edge=4)
    elif label == 2:
        for left in (-0.26, 0.26):
            for top in (-0.13, -0.01, 0.11):
                lesions += 0.8 * oval(left + random.normal(0, 0.012), top + random.normal(0, 0.012), 0.04, 0.04, edge=3)
    film += 0.45 * lesions * lungs
    if scanner.marker is not None:
        film[MARKS[scanner.marker]] = 1
    film = gaussian_filter(film.clip(0, 1) ** scanner.gamma, scanner.blur) + random.normal(0, scanner.noise, film.shape)
    return (film.clip(0, 1) * 255).astype(np.uint8), lesions * lungs > 0.3


@lru_cache(maxsize=64)
def _films(name: str, site: PhantomSite) -> list[list[bytes]]:
    """[class, patient], as PNG files."""
    random = np.random.default_rng(list(name.encode()))

    def png(label: int) -> bytes:
        film, _ = draw(label if site.lesions else None, site.scanner, random)
        Image.fromarray(film).save(file := io.BytesIO(), "png", compress_level=1)
        return file.getvalue()

    return [[png(label) for _ in range(count)] for label, count in enumerate(site.patients)]


def write_site(folder: Path, site: PhantomSite) -> Path:
    """The same folder name always gives the same films."""
    with whole_folder(folder, replace=True) as draft, (draft / "labels.csv").open("w", newline="") as sheet:
        (draft / "images").mkdir()
        writer = csv.writer(sheet)
        writer.writerow(["file", "label", "patient_id", "split"])
        for label, (name, films) in enumerate(zip(_CLASSES, _films(folder.name, site))):
            for number, film in enumerate(films):
                patient = f"p{label}{number:04}"
                (draft / "images" / f"{patient}.png").write_bytes(film)
                split = ("train", "test", "train", "val", "train")[number % 5]
                writer.writerow([f"images/{patient}.png", name, patient, split])
    return folder


def write_federation(folder: Path, sites: dict[str, PhantomSite]) -> Path:
    for name, site in sites.items():
        write_site(folder / name, site)
    return folder
