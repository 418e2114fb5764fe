"""Time and peak memory of `flwr-client pull` from a real Orthanc, for 1,000 and for 10,000 small instances.

python -m benchmarks.pull        # as root
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.orthanc import PROTOCOLS, Orthanc, instance, loopback_only, write_site

PER_PATIENT = 10
# A child's own peak: getrusage would give the parent's, if that is higher.
_COMMAND = """
import atexit, sys, time
from pathlib import Path
from cxrfed.client.cli import app

def report():
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(time.process_time(), peak.split()[1], file=sys.stderr)

atexit.register(report)
app()
"""


def load(pacs: Orthanc, patients: int) -> None:
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    for patient in range(1, patients + 1):
        dataset = instance(pixels, f"P{patient}", "20210310", patient)
        for number in range(1, PER_PATIENT + 1):
            dataset.SOPInstanceUID = f"{dataset.SeriesInstanceUID}.{number}"
            pacs.store(dataset)


def measure(site: Path) -> tuple[dict, float, float, float]:
    started = time.monotonic()
    line = [sys.executable, "-P", "-c", _COMMAND, "pull", str(site), "--json", "--state", f"{site}-state"]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    cpu, peak = map(float, done.stderr.splitlines()[-1].split())
    return json.loads(done.stdout), time.monotonic() - started, cpu, peak / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[1_000, 10_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, loopback_only():
        folder = Path(name)
        pacs = Orthanc(folder / "pacs")
        try:
            pacs.start()
            load(pacs, max(options.sizes) // PER_PATIENT)
            print("| protocol | instances | requests | wall s | CPU s | peak MB | requests of a second pull | load |")
            for protocol in options.protocols:
                for size in options.sizes:
                    rows = "".join(f"P{patient + 1},2021-03-10,normal\n" for patient in range(size // PER_PATIENT))
                    site = write_site(folder / f"{protocol}-{size}", f"MRN,date,result\n{rows}", PROTOCOLS[protocol])
                    first, wall, cpu, peak = measure(site)
                    second = measure(site)[0]
                    assert (first["new"], second["new"]) == (size, 0)
                    cells = f"{first['requests']:,} | {wall:.0f} | {cpu:.1f} | {peak:.0f} | {second['requests']:,}"
                    print(f"| {protocol} | {size:,} | {cells} | {os.getloadavg()[1]:.1f} |", flush=True)
        finally:
            pacs.kill()


if __name__ == "__main__":
    main()
