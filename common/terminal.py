"""What the three commands share: messages, progress and exit statuses."""

import atexit
import contextlib
import errno
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
import typer.core
from rich import box
from rich.console import Console
from rich.table import Column, Table

import cxrfed
from cxrfed.common.errors import Failure
from cxrfed.common.telemetry import switch_off_telemetry

log = logging.getLogger(__name__)

NOT_A_DEVICE = "Research software, not a medical device. Do not use it to diagnose or treat."

STOP_SECONDS = 30.0  # for the work to unwind after SIGTERM

# No markup: names of sites and files are users' text.
notices = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)


def one_line(text: str) -> str:
    """`printable`, for a place where a line break would forge another row or message."""
    return printable(text).replace("\n", "\\n")


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A log on a full disk must not stop the work.
        with contextlib.suppress(OSError):
            # Only a message's first line starts at the margin, so that no name can pass for a message.
            notices.print(printable(record.getMessage()).replace("\n", "\n  "))


def show_log() -> None:
    """Print cxrfed's log on standard error, unless the program has given its logger a handler or a level."""
    logger = logging.getLogger("cxrfed")
    if not logger.handlers and logger.level == logging.NOTSET:
        logger.addHandler(_NoticeHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def table_width() -> int:
    """Output to a file or a pipe is never wrapped."""
    return Console().width if sys.stdout.isatty() else 10_000


def _cell(value: object) -> str:
    return "\n".join(one_line(str(line)) for line in (value if isinstance(value, tuple) else (value,)))


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """A cell that is a tuple has a line for each of its items."""
    titles = [_cell(name) for name in header]
    cells = [[_cell(cell) for cell in row] for row in rows]
    # Headings wrap between their words before figures do.
    widths = [max(len(word) for cell in column for word in (cell.split() or [""])) for column in zip(titles, *cells)]
    columns = (Column(name, overflow="fold", min_width=min(width, 13)) for name, width in zip(titles, widths))
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0) if table_width() > 90 else 0, show_edge=False)
    for row in cells:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=table_width()).print(table)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 2 * 86400 else f"{seconds / 86400:.0f} days"


_SYSTEM_ERRORS: dict[int | None, str] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "the disk is full. Free some space and run the same command again."),
    errno.EFBIG: "has grown past the largest file allowed here. Raise the limit (ulimit -f), or use another disk.",
    errno.ENOENT: "the file or its folder does not exist. Correct the path, or make the folder first.",
    errno.EISDIR: "is a folder, but a file is needed here. Give the name of a file.",
    **dict.fromkeys((errno.EEXIST, errno.ENOTDIR), "a file stands where a folder is needed. Give another path."),
}


def explain(error: OSError) -> str:
    cause = _SYSTEM_ERRORS.get(error.errno, f"{error.strerror or error}. Check the path and its permissions.")
    return f"{error.filename}: {cause}" if error.filename else cause


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cxrfed {cxrfed.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _end_by_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # the first process of a container is not ended by the signal


@contextlib.contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """SIGTERM unwinds the work as Ctrl-C does. Unless the command then ends well, the process ends by that signal.

    Scripts see that it did not finish, and systemd counts it as a clean stop, unlike any exit status but 0.
    """
    terminated = is_overdue = False

    def give_up() -> None:
        nonlocal is_overdue
        is_overdue = True
        os.kill(os.getpid(), signal.SIGTERM)

    # Unwinding waits for threads, which no signal reaches. What is stored stays whole however the process ends.
    watchdog = threading.Timer(STOP_SECONDS, give_up)
    watchdog.daemon = True

    def interrupt(*_: object) -> None:
        nonlocal terminated
        if is_overdue:
            _end_by_sigterm()
        if not terminated:
            terminated = True
            watchdog.start()
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except BaseException as end:
        if not terminated or (isinstance(end, SystemExit) and not end.code):
            raise
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        _end_by_sigterm()
    finally:
        watchdog.cancel()


class Command(typer.Typer):
    is_running = False  # the process is then cxrfed's own, and not that of a user's program

    def __init__(self, summary: str) -> None:
        super().__init__(
            help=f"{summary}\n\n{NOT_A_DEVICE}",
            no_args_is_help=True,
            add_completion=False,
            pretty_exceptions_enable=False,
            rich_markup_mode=None,
        )
        self.callback()(_options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        switch_off_telemetry()
        show_log()
        # Otherwise Typer escapes brackets for rich's markup, even in help that it prints as plain text.
        typer.core.HAS_RICH = False
        atexit.register(gc.freeze)  # or Python searches all objects for garbage once more as it ends
        Command.is_running = True
        try:
            with _stopping_on_sigterm():
                return super().__call__(*args, **kwargs)
        except Failure as failure:
            for line in failure.lines:
                log.error(f"error: {one_line(line)}")
            sys.exit(failure.exit_status)
        except OSError as error:
            log.error(f"error: {one_line(explain(error))}")
            sys.exit(1)
        finally:
            Command.is_running = False
