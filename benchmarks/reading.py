"""Reading a site: very large films, and very many. The first start decodes and checks; the second finds the cache.

python -m benchmarks.reading [--lungs] [--archives]
"""

import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.processes import cost
from cxrfed.simulation.phantoms import Scanner, draw

LABELS = ("normal", "pneumonia", "covid-19")
CASES = [(500, (4248, 3480)), (15_000, (64, 64)), (150_000, (64, 64))]
ARCHIVE_CASES = [(1000, (64, 64)), (10_000, (64, 64))]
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


def write_films(folder: Path, count: int, size: tuple[int, int]) -> None:
    random = np.random.default_rng(0)
    chests = [Image.fromarray(draw(number % 3, Scanner(), random)[0]) for number in range(300)]

    def write(number: int) -> str:
        file = folder / f"{number // 1000}/{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        # Drawing every film would take longer than reading it, so blotches make each one distinct.
        blotches = Image.fromarray(np.random.default_rng(number).integers(0, 256, (24, 24), np.uint8))
        chest = chests[number % len(chests)]
        film = Image.blend(chest, blotches.resize(chest.size, Image.Resampling.BILINEAR), 0.15)
        film.resize(size, Image.Resampling.BILINEAR).convert("RGB").save(file, quality=90)
        return f"{file.relative_to(folder)},{LABELS[number % 3]},{number // 2}\n"

    with ThreadPoolExecutor(2) as pool:
        rows = list(pool.map(write, range(count)))
    (folder / "labels.csv").write_text("".join(["file,label,patient_id\n", *rows]))


def measure(site: Path, count: int, size: tuple[int, int]) -> str:
    with tempfile.TemporaryDirectory() as state:
        numbers = map(str, (min(224, *size), count, int("--lungs" in sys.argv)))
        command = [sys.executable, "-c", START, str(site), state, *numbers]
        found = f"{count:,} films of {size[0]} × {size[1]}: first {cost(command)}; second {cost(command)}"
        found += f"; erasing a patient {cost([sys.executable, '-c', OPT_OUT, str(site), state])}"
        for name in ("site.yaml", "out.csv"):
            (site / name).unlink()
        return found


if __name__ == "__main__":
    kinds = ("zip", "gztar") if "--archives" in sys.argv else ()
    for count, size in ARCHIVE_CASES if kinds else CASES:
        with tempfile.TemporaryDirectory() as scratch:
            site = Path(scratch, "site")
            write_films(site, count, size)
            print(measure(site, count, size), flush=True)
            for kind in kinds:
                packed = Path(shutil.make_archive(f"{scratch}/{kind}/films", kind, site)).parent
                shutil.copy(site / "labels.csv", packed)
                print(f"{kind}: {measure(packed, count, size)}", flush=True)
