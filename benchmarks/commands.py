"""What a hospital's commands cost, on small and large inputs. Prints the table in docs/speed.md.

python -m benchmarks.commands [--scale 0.1] [--lungs] [small large alike dicom start pacs] [archives memory]
"""

import argparse
import json
import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.processes import cost, line, output
from cxrfed.client.images.decode import read_film
from cxrfed.client.oversight.ledger import Ledger, Release, now
from cxrfed.client.state import StateFolder
from cxrfed.simulation.phantoms import Scanner, draw
from tests.archives import dimse_archive, web_archive
from tests.orthanc import instance, write_site

LABELS = ("normal", "pneumonia", "covid-19")
Rows = Iterator[tuple[str, str]]
# What a client does before its first round.
START = """
import sys
from pathlib import Path
from cxrfed.client.hospital import Hospital
from cxrfed.client.site.site import open_site
from cxrfed.client.state import StateFolder
from cxrfed.common.config.settings import Preprocessing
from cxrfed.common.task.catalogue import default_task
preprocessing = Preprocessing(int(sys.argv[3]), lungs=int(sys.argv[5]))
site = open_site(Hospital(StateFolder(sys.argv[2]), Path(sys.argv[1])), default_task(), preprocessing)
site.require_usable()
assert sum(map(len, site.by_split().splits.values())) == int(sys.argv[4])
"""
OPT_OUT = """
import sys
from pathlib import Path
from cxrfed.client.hospital import Hospital
from cxrfed.client.state import StateFolder
site = Path(sys.argv[1])
(site / "site.yaml").write_text("opt_out: out.csv")
(site / "out.csv").write_text("MRN\\n7\\n")
Hospital(StateFolder(sys.argv[2]), site).opt_outs()
"""
MODEL = """
import sys
from pathlib import Path
from cxrfed.common.config.settings import Simulation
from cxrfed.common.models.folder import save_model
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.records.metadata import ModelMetadata
from cxrfed.server.jobs.pretrained import starting_model
save_model(starting_model(parse_settings(Simulation, sys.argv[2:])), Path(sys.argv[1]), ModelMetadata())
"""


@dataclass(frozen=True)
class Used:
    cpu: float
    wall: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.cpu:.1f} CPU s, {self.wall:.1f} s, {self.megabytes:.0f} MB"


def used(command: list[str]) -> Used:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    whole = cost(command)
    return Used(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, whole.seconds, whole.megabytes)


def python(code: str, *words: object) -> list[str]:
    return [sys.executable, "-P", "-c", code, *map(str, words)]


def chest(seed: int = 0) -> Image.Image:
    return Image.fromarray(draw(0, Scanner(), np.random.default_rng(seed))[0])


def write_films(folder: Path, count: int, size: tuple[int, int], kinds: int = 300, blotched: float = 0.15) -> Path:
    """Drawing every film would take longer than reading it, so blotches make many of a few `kinds` of chest."""
    random = np.random.default_rng(0)
    chests = [Image.fromarray(draw(number % 3, Scanner(), random)[0]) for number in range(min(kinds, count))]

    def write(number: int) -> str:
        file = folder / f"{number // 1000}/{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(np.random.default_rng(number).integers(0, 256, (24, 24), np.uint8))
        drawn = chests[number % kinds]
        film = Image.blend(drawn, blotches.resize(drawn.size, Image.Resampling.BILINEAR), blotched)
        film.resize(size, Image.Resampling.BILINEAR).convert("RGB").save(file, quality=90)
        return f"{file.relative_to(folder)},{LABELS[number % 3]},{number // 2}\n"

    with ThreadPoolExecutor(2) as pool:
        rows = list(pool.map(write, range(count)))
    (folder / "labels.csv").write_text("".join(["file,label,patient_id\n", *rows]))
    return folder


def starts(site: Path, count: int, side: int) -> tuple[Used, Used]:
    command = python(START, site, f"{site}-state", side, count, int(options.lungs))
    return used(command), used(command)


def scaled(count: int) -> int:
    return max(round(count * options.scale), 1)


def small(folder: Path) -> Rows:
    site = write_films(folder / "site", count := scaled(150_000), (64, 64))
    first, later = starts(site, count, 64)
    yield f"first reading of {count:,} JPEG films of 64 × 64", str(first)
    yield "a later start with them", str(later)
    yield "erasing a patient who has opted out", str(used(python(OPT_OUT, site, f"{site}-state")))


def large(folder: Path) -> Rows:
    first, later = starts(write_films(folder / "site", count := scaled(200), (4248, 3480)), count, 224)
    each = f"{(first.cpu - later.cpu) / count * 1000:.0f} CPU ms a film"
    yield f"first reading of {count} JPEG films of 4248 × 3480", f"{each}, {first.megabytes:.0f} MB"


def alike(folder: Path) -> Rows:
    costs = []
    for count in (scaled(1500), scaled(15_000)):
        site = write_films(folder / str(count), count, (64, 64), kinds=30, blotched=0.085)
        costs.append(used(line("flwr-client", "check", site, "--state", f"{site}-state")))
        yield f"`check` of {count:,} look-alike films", str(costs[-1])
    yield "the second against the first", f"{costs[1].cpu / costs[0].cpu:.1f} times"


def dicom(folder: Path) -> Rows:
    grey = np.asarray(chest().resize((3000, 3000), Image.Resampling.BILINEAR))
    dataset = instance(grey[:1], "P1", "20260105", 1, WindowCenter=2048, WindowWidth=4096)
    dataset.set_pixel_data(grey.astype(np.uint16) * 16, "MONOCHROME2", 12)
    dataset.save_as(folder / "film.dcm", enforce_file_format=True)
    started = time.process_time()
    assert all(isinstance(read_film(folder / "film.dcm")[1], Image.Image) for _ in range(10))
    yield "decoding an uncompressed DICOM film of 3000 × 3000", f"{(time.process_time() - started) * 100:.0f} CPU ms"


def start(folder: Path) -> Rows:
    state = StateFolder(folder / "state")
    Ledger(state.file("ledger.json")).create([Release(now(), "run", "site", "step", "train", "", 4.0, 0.1)] * 100)
    state.ledger_note.write_text(str(state.ledger))
    (folder / "site").mkdir()
    chest().save(film := folder / "site/film.png")
    used(python(MODEL, folder / "model"))  # which also brings the libraries into the disk's cache
    torch = used(python("import torch"))
    yield "a bare `import torch`", str(torch)
    for words in (["predict", folder / "model", film], ["ledger"], ["studies"], ["use", folder / "site"]):
        own = used(line("flwr-client", *words, "--state", state.folder))
        yield f"`{words[0]}`", f"{own}: {own.cpu / torch.cpu:.2f} of that import"


def pacs(folder: Path) -> Rows:
    pixels, count = np.asarray(chest().resize((16, 16))), 50
    studies = [instance(pixels, f"P{number}", "20210310", number) for number in range(1, count + 1)]
    sheet = "MRN,date,result\n" + "".join(f"{study.PatientID},2021-03-10,normal\n" for study in studies)
    with web_archive(studies) as (web, _), dimse_archive(studies) as dimse:
        for name, keys in (("DICOMweb", web), ("C-GET", dimse)):
            words = ("pull", write_site(folder / name, sheet, keys), "--json", "--state", folder / "state")
            first, second = (json.loads(output("flwr-client", *words))["requests"] for _ in range(2))
            yield f"requests by {name} for {count} studies of one film", f"{first}; {second} in a second pull"


def archives(folder: Path) -> Rows:
    for count in (scaled(1000), scaled(10_000)):
        site = write_films(folder / str(count), count, (64, 64))
        for kind in ("zip", "gztar"):
            packed = Path(shutil.make_archive(f"{site}-{kind}/films", kind, site)).parent
            shutil.copy(site / "labels.csv", packed)
            yield f"{count:,} films in a {kind} file", "first {}; later {}".format(*starts(packed, count, 64))


def memory(folder: Path) -> Rows:
    used(python(MODEL, folder / "model", "model.side=64"))
    chest().save(film := folder / "film.png")
    for count in (scaled(1000), scaled(10_000)):
        (films := folder / str(count)).mkdir()
        for number in range(count):
            os.link(film, films / f"{number}.png")
        words = ("predict", folder / "model", films, "--state", folder / "state")
        yield f"`predict` on {count:,} films", str(used(line("flwr-client", *words)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (small, large, alike, dicom, start, pacs, archives, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts)[:-2], help="default: all but archives and memory")
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of films")
    parser.add_argument("--lungs", action="store_true", help="crop to the lungs")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    for name in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            for what, found in parts[name](Path(scratch)):
                print(f"| {what} | {found} |", flush=True)
