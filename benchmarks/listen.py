"""Latency, throughput and memory of `flwr-client listen`, between a real Orthanc's films and its results.

python -m benchmarks.listen MODEL FILMS                    # as root; FILMS is a folder of PNG or JPEG chest films
python -m benchmarks.listen MODEL FILMS --memory 10000     # small films, and the resident memory as they pass
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import Dataset, uid
from pynetdicom import AE

from cxrfed.client.hospital import Hospital
from cxrfed.client.inference.in_use import ModelsInUse
from cxrfed.client.state import StateFolder
from tests.orthanc import MOVE_PORT, PROTOCOLS, Orthanc, instance, loopback_only


def films(folder: Path, side: int, count: int = 20) -> Iterator[Dataset]:
    """Uncompressed, in 12 of 16 bits, each of a new patient."""
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() in (".png", ".jpg", ".jpeg"))
    chosen = np.random.default_rng(0).permutation(len(files))[:count]
    greys = [np.asarray(Image.open(files[index]).convert("L").resize((side, side))) for index in chosen]
    for number, grey in enumerate(itertools.cycle(greys), 1):
        dataset = instance(grey[:1], f"P{number}", "20260105", number, WindowCenter=2048, WindowWidth=4096)
        dataset.set_pixel_data(grey.astype(np.uint16) * 16, "MONOCHROME2", 12, generate_instance_uid=False)
        yield dataset


def wait_until(condition: Callable[[], object], pause: float = 0.02) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


class Service:
    def __init__(self, folder: Path, model: Path, pacs: Orthanc) -> None:
        self.site, self.state, self.pacs = folder / "site", folder / "state", pacs
        self.site.mkdir()
        keys = {"listen": {"port": MOVE_PORT, "from": "127.0.0.1"}, "results": PROTOCOLS["c-get"]}
        (self.site / "site.yaml").write_text(json.dumps(keys | {"pacs": PROTOCOLS["c-get"]}))
        self.hospital = Hospital(StateFolder(self.state), self.site)
        ModelsInUse(self.hospital).switch_to(model)

    @contextmanager
    def running(self) -> Iterator[None]:
        words = ["listen", self.site, "--state", self.state, "--device", "cpu"]
        log = self.site.with_name("log")
        with log.open("w") as file:
            line = [sys.executable, "-c", "from cxrfed.client.cli import app; app()", *words]
            self.process = subprocess.Popen(line, stderr=file)
        try:
            wait_until(lambda: "Results go" in log.read_text() or self.process.poll() is not None)
            yield
        finally:
            self.process.terminate()
            self.process.wait()
            print(*log.read_text().splitlines()[-2:], sep="\n", file=sys.stderr)

    def wait_for_results(self, pause: float = 0.02) -> None:
        wait_until(lambda: self.hospital.store.spool.count_waiting() == (0, 0), pause)

    def count_instances(self) -> int:
        return self.pacs.rest("GET", "statistics")["CountInstances"]

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def megabytes(self) -> float:
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def speed(service: Service, source: Iterator[Dataset], count: int) -> None:
    """The clock runs from the order to send until the PACS has taken the last result."""
    pacs = service.pacs
    stored = [pacs.store(next(source)) for _ in range(2 * count + 2)]
    pacs.send(*stored[:2])  # the first film also loads highdicom's tables
    service.wait_for_results()
    times, costs = [], defaultdict(list)
    for each in stored[2 : count + 2]:
        held, cpu, started = service.count_instances(), service.cpu_seconds(), time.monotonic()
        pacs.send(each)
        arrived = time.monotonic()
        service.wait_for_results()
        times.append((arrived - started, time.monotonic() - arrived, time.monotonic() - started))
        costs["flagged" if service.count_instances() > held + 1 else "not flagged"].append(service.cpu_seconds() - cpu)
    for title, own in zip(("transfer", "from arrival to stored result", "both"), np.transpose(times)):
        print(f"{title}: median {np.median(own):.2f} s, 95th percentile {np.quantile(own, 0.95):.2f} s")
    for title, own in costs.items():
        print(f"{len(own)} {title}: {np.mean(own):.2f} CPU s a film")
    started, cpu = time.monotonic(), service.cpu_seconds()
    pacs.send(*stored[count + 2 :])
    service.wait_for_results(0.1)
    rate = count / (time.monotonic() - started)
    print(f"{count} films at once: {rate:.1f} films a second, {(service.cpu_seconds() - cpu) / count:.2f} CPU s a film")
    print(f"flagged: {len(pacs.instances(Modality='OT'))} of {len(stored)}; memory: {service.megabytes():.0f} MB")


def memory(service: Service, source: Iterator[Dataset], count: int) -> None:
    entity = AE("DEVICE")
    entity.add_requested_context(uid.DigitalXRayImageStorageForPresentation, uid.ExplicitVRLittleEndian)
    started, step = time.monotonic(), count // 10
    for done in range(step, count + 1, step):
        association = entity.associate("127.0.0.1", MOVE_PORT, ae_title="CXRFED")
        for dataset in itertools.islice(source, step):
            assert association.send_c_store(dataset).Status == 0
        association.release()
        service.wait_for_results(0.2)
        cost = f"{time.monotonic() - started:.0f} s, {service.cpu_seconds():.0f} CPU s"
        print(f"{done:,} films: {service.megabytes():.0f} MB, {cost}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("films", type=Path)
    parser.add_argument("--count", type=int, default=40, help="films for the latency, and as many for the backlog")
    parser.add_argument("--memory", type=int, metavar="FILMS")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, loopback_only():
        pacs = Orthanc(Path(name, "pacs"))
        try:
            pacs.start()
            service = Service(Path(name), options.model, pacs)
            with service.running():
                if options.memory:
                    memory(service, films(options.films, 128), options.memory)
                else:
                    speed(service, films(options.films, 3000), options.count)
            print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
        finally:
            pacs.kill()


if __name__ == "__main__":
    main()
