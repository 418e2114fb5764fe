import os

# Tests run several processes on few cores, and equal results need equal thread counts.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.update(RAY_worker_niceness="0")  # or its workers starve beside other tests

import gc
import shutil
import signal
import tempfile

import hypothesis
import pytest

from cxrfed.client.patients.opt_out import may_name_a_list, site_file_at
from cxrfed.client.patients.register import known_folders, register
from cxrfed.client.state import StateFolder
from cxrfed.common.telemetry import switch_off_telemetry
from cxrfed.common.terminal import show_log
from cxrfed.simulation.phantoms import PhantomSite, Scanner, write_federation
from tests.support import THREE_ROUNDS, allow_unmasked, simulate

switch_off_telemetry()
show_log()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def _is_roomy(folder):
    return (
        os.access(folder, os.W_OK)
        and shutil.disk_usage(folder).free > 8 << 30
        and not os.statvfs(folder).f_flag & os.ST_NOEXEC
    )


# The product syncs each file and transaction, which takes a disk milliseconds. TMPDIR=/tmp runs the tests on one.
if "TMPDIR" not in os.environ and _is_roomy("/dev/shm"):
    os.environ["TMPDIR"] = tempfile.tempdir = "/dev/shm"


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes over about 5 s, so `make quick` leaves it out")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays, and searching PyTorch's objects for garbage takes 0.4 s each time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        experiment = item.path.stem in ("test_cluster", "test_compare", "test_papers", "test_tuning")
        starts_processes = "deployed" in item.fixturenames and "grid" not in item.fixturenames
        if experiment or starts_processes or {"browser", "learnt_run"} & set(item.fixturenames):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ.pop("CXRFED_STATE", None)
    return StateFolder(None)


@pytest.fixture
def tmp_path(tmp_path, request):
    """Emptied once its test has passed. The folder stays, or pytest would give its name to another test."""
    failed = request.session.testsfailed
    yield tmp_path
    if request.session.testsfailed == failed:
        shutil.rmtree(tmp_path, ignore_errors=True)
        tmp_path.mkdir(exist_ok=True)


@pytest.fixture(autouse=True)
def leave_no_opt_outs(private_state):
    """A list, or a broken site.yaml that may name one, would hold for every later test in this state folder.

    Sites that are gone are forgotten too, since each command looks into every folder that the hospital knows.
    """
    yield
    if (private_state.folder / "patients.sqlite").exists():
        folders = [each for each in known_folders(private_state) if each.path]
        gone = [(each.id,) for each in folders if not any(each.path.glob("*"))]
        naming = [(each.id,) for each in folders if may_name_a_list(site_file_at(each.path))]
        for (name,) in gone:
            (private_state.folder / f"cache/{name}.films").unlink(missing_ok=True)
        with register(private_state) as database:
            database.executemany("DELETE FROM folders WHERE id = ?", gone + naming)
            for table in ("cohorts", "splits"):
                database.executemany(f"DELETE FROM {table} WHERE site = ?", gone)
            for table in ("listed", "aliases", "withheld"):
                database.execute(f"DELETE FROM {table}")


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    """Three unlike sites, each with enough patients of its classes in every split. Do not change them.

    `west` has one class and only `north` has both infections, so they cannot feed a secure sum; `teachers` can.
    """
    return write_federation(
        tmp_path_factory.mktemp("sites"),
        {
            "east": PhantomSite((25, 25, 0), Scanner(0.9)),
            "north": PhantomSite((25, 25, 25), Scanner(1.1)),
            "west": PhantomSite((0, 0, 30), Scanner(1.0, 0.9)),
        },
    )


@pytest.fixture(scope="session")
def teachers(tmp_path_factory):
    """Three sites that each hold every class, so that a secure sum withholds nothing. Do not change them.

    Their policies allow unmasked updates, which those of `sites` do not.
    """
    gammas = {"east": 0.9, "north": 1.1, "west": 1.0}
    root = write_federation(
        tmp_path_factory.mktemp("teachers"),
        {name: PhantomSite((25, 25, 25), Scanner(gamma)) for name, gamma in gammas.items()},
    )
    for name in gammas:
        allow_unmasked(root / name)
    return root


@pytest.fixture(scope="session")
def teachers_run(teachers, external, tmp_path_factory, private_state):
    return simulate(tmp_path_factory.mktemp("runs") / "teachers", *THREE_ROUNDS, data=teachers, external=external)


@pytest.fixture(scope="session")
def external(tmp_path_factory):
    return write_federation(tmp_path_factory.mktemp("external"), {"abroad": PhantomSite((6, 6, 6))})


@pytest.fixture(scope="session")
def tiny_run(sites, external, tmp_path_factory, private_state):
    return simulate(tmp_path_factory.mktemp("runs") / "tiny", *THREE_ROUNDS, data=sites, external=external)


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser):
    """Opens a report, insists that it is offline and sound, and returns its text."""

    def opened(path):
        page, trouble = browser.new_page(), []
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url[:80]))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.goto(path.as_uri())
        assert [each for each in trouble if not each.startswith("data:")] == []
        assert page.locator("script").count() == 0
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        text = page.inner_text("body")
        page.close()
        return text

    return opened


@pytest.fixture
def deployed(tmp_path, teachers):
    from tests.deployed import Deployed

    federation = Deployed(tmp_path, teachers)
    yield federation
    federation.close()


@pytest.fixture
def study(tmp_path, teachers):
    from tests.deployed import Study

    federation = Study(tmp_path, teachers)
    yield federation
    federation.close()


@pytest.fixture
def grid(deployed):
    """The coordinator's port, served from this process, with two sites invited."""
    from cxrfed.server.service import listening
    from cxrfed.server.transport.fleet import FleetGrid

    deployed.invite("east", "west")
    grid = FleetGrid(deployed.folder)
    with listening(deployed.folder, grid) as tls:
        grid.tls = tls
        yield grid


@pytest.fixture(scope="session", params=["flat", "hierarchical"])
def learnt_run(request, tmp_path_factory, private_state):
    """A pretrained B0-X that has really learnt the phantoms."""
    root = tmp_path_factory.mktemp(request.param)
    data = write_federation(root / "data", {"one": PhantomSite((50, 50, 50))})
    # With the default rate, the head needs several times these 24 steps to get every film right.
    words = ["model.weights=imagenet", "model.side=128", "rounds=2", "recipe.head_rate=10"]
    words.append(f"hierarchy={request.param}")
    return simulate(root / "run", *words, data=data)
