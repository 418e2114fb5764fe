"""The `flwr-server` command. Each subcommand imports what it needs, so that --help answers at once."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from cxrfed.common.errors import Failure, Problems
from cxrfed.common.notify import NotifyCommand
from cxrfed.common.quick_start import load_networks
from cxrfed.common.storage import read_record, to_plain
from cxrfed.common.systemd import Root, install_units
from cxrfed.common.terminal import Command, printable

if TYPE_CHECKING:
    from cxrfed.common.config.settings import Deployment
    from cxrfed.server.jobs.queue import JobQueue
    from cxrfed.server.transport.invitations import FederationFolder

log = logging.getLogger(__name__)

app = Command("Coordinate a federation of hospitals. Start with init, then invite, then run.")

Fed = Annotated[Path, Argument(metavar="FED", help="The federation's folder, which `init` makes.")]
SiteName = Annotated[str, Argument(metavar="SITE_NAME", help="Your name for the hospital, such as north.")]
Overrides = Annotated[list[str] | None, Argument(metavar="out=RUN [SETTING=VALUE]...")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Detach = Annotated[bool, Option("--detach", help="Queue the job and return at once. `flwr-server serve` runs it.")]
HealthPort = Annotated[
    int | None,
    Option(min=1, max=65535, metavar="N", help="Answer gRPC health checks on this port, to this machine only."),
]


def _folder(fed: Path) -> "FederationFolder":
    from cxrfed.server.transport.invitations import FederationFolder

    return FederationFolder(fed)


def _queue(fed: Path) -> "JobQueue":
    from cxrfed.server.jobs.queue import JobQueue

    return JobQueue(_folder(fed))


@app.command()
def init(
    fed: Fed,
    host: Annotated[str, Option(metavar="NAME", help="This machine's name or address, as hospitals reach it.")],
    port: Annotated[int, Option(min=1, max=65535, metavar="N", help="The TCP port that hospitals connect to.")],
    bind: Annotated[str | None, Option(metavar="ADDRESS", help="Listen only on this network address.")] = None,
    task: Annotated[
        str | None,
        Option(
            metavar="NAME", help="What to predict: covid (the default), tuberculosis, nih14, chexpert or a YAML file."
        ),
    ] = None,
) -> None:
    """Make a federation: a folder with the list of hospitals, and the server's certificates."""
    from cxrfed.common.task.catalogue import choose_task

    _folder(fed).create(host, port, bind, choose_task(task) if task else None)
    print(printable(f"Made {fed}. Keep it private, and back it up. Next: flwr-server invite"))


@app.command()
def invite(
    fed: Fed,
    site: SiteName,
    out: Annotated[Path, Option(metavar="KIT", help="The kit file to write.")],
    evaluate_only: Annotated[
        bool, Option("--evaluate-only", help="Test models at this hospital, but never train there.")
    ] = False,
    public_key: Annotated[
        Path | None, Option(metavar="FILE", help="The .pub file, if the hospital made its own key.")
    ] = None,
) -> None:
    """Invite a hospital. This writes its kit, the file that it needs to connect."""
    _folder(fed).invite(site, out, evaluate_only=evaluate_only, public_key=public_key)
    advice = "It holds no secret." if public_key else "It holds the site's key: send it privately, then delete it."
    print(printable(f"Wrote {out} for {site}. {advice}"))


@app.command()
def revoke(fed: Fed, site: SiteName) -> None:
    """Cancel a hospital's invitation. Its kit stops working at once, even during a run."""
    _folder(fed).revoke(site)
    print(printable(f"Revoked {site}."))


@app.command()
def renew(fed: Fed) -> None:
    """Replace the server's key and certificate. Kits stay valid, and the server needs no restart."""
    _folder(fed).renew()
    print("Renewed the certificate.")


@app.command()
def serve(
    fed: Fed,
    console_port: Annotated[
        int | None, Option(min=1, max=65535, metavar="N", help="Show a status page on this port, to this machine only.")
    ] = None,
    health_port: HealthPort = None,
    notify: NotifyCommand = None,
) -> None:
    """Stay up, and run the queued jobs one after another.

    With --notify, your command runs whenever a job ends, fails or starts to wait for someone.
    """
    queue = _queue(fed)
    try:
        with queue.serving():
            from cxrfed.server import service

            service.serve(queue, health_port=health_port, console_port=console_port, notify=notify)
    except KeyboardInterrupt:
        log.info("Stopped. The queue is kept, and a job that was running goes on at the next start.")


@app.command()
def write_units(root: Root = Path("/")) -> None:
    """Install the server's systemd units. Run it as root."""
    install_units("flwr-server", root)


def _submit(
    queue: "JobQueue", settings: "Deployment", problems: Problems, detach: bool, health_port: int | None = None
) -> None:
    load_networks()
    from cxrfed.server import submission
    from cxrfed.server.jobs.kinds import entry_for
    from cxrfed.server.jobs.preparation import check_job
    from cxrfed.server.report.outcome import print_outcome

    folder = check_job(queue.federation, settings, problems)
    if detach:
        submission.enqueue(queue, entry_for(settings))
        if not queue.is_served():
            log.info("It will start when `flwr-server serve` does.")
    else:
        submission.require_results(submission.carry_out(queue, entry_for(settings), health_port))
        print_outcome(folder)


@contextlib.contextmanager
def _interruptible(queue: "JobQueue", alone: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        served = "No longer following. A queued job goes on: `flwr-server status` shows it, and `cancel` stops it."
        log.info(served if queue.is_served() else alone)
        raise typer.Exit(1) from None


@app.command()
def run(
    fed: Fed,
    words: Overrides = None,
    health_port: HealthPort = None,
    detach: Detach = False,
    keep_best: Annotated[
        bool, Option("--keep-best", help="Let Ctrl-C end the run with its best round as a finished model.")
    ] = False,
) -> None:
    """Train a model with the hospitals. Example: flwr-server run fed out=runs/first

    The same command resumes a stopped run. With a higher `rounds`, it adds rounds to a finished one. If `serve` is
    running, the job joins its queue. These are the main settings, which docs/settings.md explains:

    \b
    task=covid|tuberculosis|nih14|chexpert  or  classes=[a,b]  or  findings=[a,b]
    model=b0  model.side=224  hierarchy=flat|hierarchical  rounds=6  seed=0  init=MODEL
    recipe=default|fedavg|paper  strategy=fedavg|fedadam|median|flower  deadline=3600  quorum=N
    privacy=off|dp  privacy.epsilon=8  secure_aggregation=auto|true|false
    threshold=f1|none|0.95  wire_bits=8|16|32  sites=[a,b]  dataset=NAME  study="Title"  purpose="Text"
    """
    queue = _queue(fed)
    advice = (
        "Stopped before the run ended. The same command resumes it; "
        "`flwr-server cancel FED RUN` keeps its best round as a finished model."
    )
    with _interruptible(queue, advice):
        from cxrfed.common.config.settings import Deployment
        from cxrfed.common.parsing.loading import parse_settings
        from cxrfed.server.submission import keeping_best_on_interrupt

        problems = Problems()
        settings = parse_settings(Deployment, words or [], problems, queue.federation.task)
        with keeping_best_on_interrupt(queue, settings.out or "") if keep_best else contextlib.nullcontext():
            _submit(queue, settings, problems, detach, health_port)


@app.command()
def evaluate(
    fed: Fed,
    model: Annotated[Path, Argument(metavar="MODEL", help="A model folder.")],
    words: Overrides = None,
    detach: Detach = False,
) -> None:
    """Test a model at the hospitals, without training. A hospital that trained it uses only its test patients.

    \b
    sites=[a,b]  dataset=NAME  study="Title"  purpose="Text"  deadline=3600  privacy=off|dp  privacy.epsilon=2
    """
    queue = _queue(fed)
    with _interruptible(queue, "Stopped before the test ended. The same command starts it again."):
        from cxrfed.server.jobs.kinds import evaluation_settings

        problems = Problems()
        _submit(queue, evaluation_settings(model, words or [], problems), problems, detach)


@app.command()
def count(
    fed: Fed,
    words: Annotated[list[str] | None, Argument(metavar="[SETTING=VALUE]...")] = None,
    as_json: AsJson = False,
) -> None:
    """Count each hospital's patients by class, and show what could be learnt from whom. Small counts stay hidden.

    \b
    task=covid|tuberculosis|nih14|chexpert  or  classes=[a,b]  or  findings=[a,b]
    sites=[a,b]  dataset=NAME  study="Title"  purpose="Text"  deadline=300
    """
    queue = _queue(fed)
    with _interruptible(queue, "Stopped before the count ended."):
        from cxrfed.server import submission
        from cxrfed.server.jobs.kinds import counting_settings, entry_for
        from cxrfed.server.report.counts import print_counts

        queue.federation.register()
        entry = submission.carry_out(queue, entry_for(counting_settings(queue.federation, words or [])))
        submission.require_results(entry)
    counts = read_record(Path(entry.out, "metrics.json"), dict, "Count again.")
    if as_json:
        print(json.dumps(counts, indent=2))
    else:
        print_counts(counts)
    if not counts["sites"]:
        raise Failure("No site gave its counts. Correct what is named above, and count again.")


@app.command()
def cancel(
    fed: Fed,
    out: Annotated[Path, Argument(metavar="RUN", help="The job's `out` folder.")],
    pause: Annotated[bool, Option("--pause", help="Only stop it, so that its command can resume it.")] = False,
) -> None:
    """Stop a run, and keep its best round as a finished model. A job that has not begun leaves the queue."""
    queue = _queue(fed)
    with _interruptible(queue, "Stopped before the model was written. The same command goes on with it."):
        from cxrfed.server import submission

        entry = submission.cancel(queue, out, "pause" if pause else "keep")
    if entry.state == "cancelled" and not entry.has_results:
        print(f"Job {entry.number} had made nothing new, and has left the queue.")
    elif entry.state == "stopped":
        print(f"Job {entry.number} has stopped. The command that started it resumes it.")
    else:
        submission.require_results(entry)
        from cxrfed.server.jobs.kinds import settings_of
        from cxrfed.server.jobs.preparation import run_folder
        from cxrfed.server.report.outcome import print_outcome

        if entry.state == "finished":
            print(f"Job {entry.number} had no round to cut short. These are the results of the finished run.")
        print_outcome(run_folder(settings_of(entry)))


@app.command()
def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN RUN...", help="Folders of finished runs or evaluations.")],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")],
) -> None:
    """Put finished runs side by side in one page."""
    from cxrfed.server.report.comparison import write_comparison

    print(printable(write_comparison(runs, out)))
    print(printable(f"Wrote {out}."))


@app.command()
def status(fed: Fed, as_json: AsJson = False) -> None:
    """Show which hospitals are connected, which jobs are queued, and whom the running job waits for."""
    from cxrfed.server.status import print_status, read_status

    found = read_status(_queue(fed))
    if as_json:
        print(json.dumps(to_plain(found), indent=2))
    else:
        print_status(found)
