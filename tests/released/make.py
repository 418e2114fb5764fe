"""Makes VERSION.tar.xz, from 0.3.0 on: what users of a release have on their disks, and what it predicted and said.

Run it with the release's own code, from its checkout:  PYTHONPATH=$PWD python PATH/TO/make.py
The keys in the archive belong to a federation on localhost that exists only for the tests.
"""

import contextlib
import importlib
import lzma
import multiprocessing
import os
import shutil
import socket
import tarfile
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

from PIL import Image

import cxrfed
from cxrfed.client.cli import app as client
from cxrfed.client.oversight.studies import read_studies, record_decision
from cxrfed.client.state import StateFolder, path_key
from cxrfed.server.cli import app as server
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.simulation.cli import app as sim
from cxrfed.simulation.phantoms import PhantomSite, Scanner, write_federation

TINY = ("model=test_efficientnet", "model.side=32", "model.weights=random")
TINY += ("recipe.learning_rate=0.003", "recipe.augmentation=none", "model.head=linear")  # quick to learn, and small
SITES = ("east", "north", "west")


def start(app, *words, out=None, prepare=None):
    def run():
        if out:
            os.dup2(os.open(out, os.O_WRONLY | os.O_CREAT), 1)
        if prepare:
            prepare()
        app(args=[str(word) for word in words])

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def call(app, *words, status=0, **options):
    process = start(app, *words, **options)
    process.join()
    assert process.exitcode == status, words


def die_before_saving_round_2():
    save = RunFolder.save_checkpoint
    RunFolder.save_checkpoint = lambda self, now: os._exit(9) if len(now.history.rounds) == 2 else save(self, now)


def write_sites():
    scanners = (Scanner(0.9), Scanner(1.1), Scanner(1.0, 0.9))
    write_federation(Path("sites"), {name: PhantomSite((25, 25, 25), each) for name, each in zip(SITES, scanners)})
    for film in Path("sites").rglob("*.png"):
        Image.open(film).resize((48, 48), Image.Resampling.BOX).save(film)
    Path("sites/north/site.yaml").write_text("policy: {approve_studies: true}")
    # Both have the faint patches as their one disease, since those are the quicker to learn.
    for name, words in (("tb", ("negative", "tuberculosis")), ("two", ("normal", "pneumonia"))):
        sheet = shutil.copytree("sites/east", Path(name, "east")) / "labels.csv"
        rows = "".join(row for row in sheet.read_text().splitlines(keepends=True) if "pneumonia" not in row)
        sheet.write_text(rows.replace("normal", words[0]).replace("covid-19", words[1]))
        for film in sheet.parent.glob("images/p1*"):
            film.unlink()


def approving_until_it_ends(process, status):
    state = StateFolder("states/north")
    while process.is_alive():
        time.sleep(0.5)
        for study in read_studies(state):
            if study.status == "waiting":
                record_decision(state, study.id, approve=True)
    assert process.exitcode == status


def deploy():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    call(server, "init", "fed", "--host", "localhost", "--port", port)
    for name in SITES:
        call(server, "invite", "fed", name, "--out", f"kits/{name}.kit")
    clients = [
        start(client, "run", f"sites/{name}", "--kit", f"kits/{name}.kit", "--state", f"states/{name}")
        for name in SITES
    ]
    approving_until_it_ends(start(server, "run", "fed", "out=runs/finished", *TINY, "rounds=3", "study=First"), 0)
    call(server, "run", "fed", "out=runs/secure", *TINY, "rounds=3", "study=Second", "--detach")
    call(server, "run", "fed", "out=runs/queued", *TINY, "rounds=1", "sites=[east]", "--detach")
    approving_until_it_ends(start(server, "serve", "fed", prepare=die_before_saving_round_2), 9)
    for process in clients:
        process.terminate()
        process.join()


def make():
    write_sites()
    for folder in ("kits", "expected"):
        Path(folder).mkdir()
    deploy()
    simulated = ("run", *TINY, "state=states/simulation")
    call(sim, *simulated, "data=tb", "out=runs/tb", "rounds=3", "classes=[tuberculosis,negative]")
    call(sim, *simulated, "data=two", "out=runs/no-covid", "rounds=3")
    call(sim, *simulated, "data=sites", "out=runs/plain", "rounds=3", prepare=die_before_saving_round_2, status=9)

    for run in ("finished", "tb", "no-covid"):
        call(client, "predict", f"runs/{run}/model", "sites/east/images", "--csv", f"expected/{run}.csv")
    call(client, "studies", "--state", "states/north", "--json", out="expected/studies.json")
    call(server, "status", "fed", "--json", out="expected/status.json")

    # Caches can be made again, and the hospitals' copies of the model equal the coordinator's.
    for folder in [*Path("states").rglob("cache"), *Path("states").rglob("model")]:
        shutil.rmtree(folder, ignore_errors=True)
    # Optimiser files are large and all alike, so one stands for them.
    for file in Path("states").rglob("*.optimizer"):
        if not file.match(f"simulation/runs/*-{path_key(Path('sites/east'))[:8]}/0-00001.optimizer"):
            file.unlink()
    for run in ("tb", "no-covid"):
        Path("runs", run, "report.html").unlink()
    Path("runs/no-covid/final-state.safetensors").unlink()
    # The tests put the folder that they unpack into in place of @ROOT@.
    for file in Path().rglob("*"):
        if file.suffix in (".json", ".yaml", ".path", ".csv", ".log"):
            file.write_bytes(file.read_bytes().replace(bytes(Path.cwd()), b"@ROOT@"))
    # A run's folder in a state is named after a hash of its site's path, which the tests put back for theirs.
    for name in SITES:
        for folder in list(Path("states").rglob(f"*-{path_key(Path('sites', name))[:8]}")):
            folder.rename(folder.with_name(f"{folder.name[:-8]}SITE-{name}"))


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    for module in ("cxrfed.client.service", "cxrfed.server.service", "cxrfed.simulation.run", "torch._dynamo"):
        importlib.import_module(module)  # once, before the commands are forked
    archive = Path(__file__).resolve().with_name(f"{cxrfed.__version__}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        make()
        # The largest dictionary, so that weights which several files share are stored once.
        with lzma.open(archive, "wb", preset=9) as packed, tarfile.open(fileobj=packed, mode="w") as tar:
            for folder in sorted(Path().iterdir()):
                tar.add(folder, filter=anonymous)
        for file in Path().rglob("*"):
            assert not file.is_file() or scratch.encode() not in file.read_bytes(), file
