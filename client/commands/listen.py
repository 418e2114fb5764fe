"""Scoring films as they arrive."""

import logging
import os

import typer

from cxrfed.client.commands.options import Device, SiteArgument, StateOption
from cxrfed.common.notify import NotifyCommand

log = logging.getLogger(__name__)
app = typer.Typer()


@app.command()
def listen(
    site: SiteArgument, notify: NotifyCommand = None, state: StateOption = None, device: Device = "auto"
) -> None:
    """Score each new chest film with the model in use, and send the result to the viewer.

    Say under `listen:` in site.yaml how films come, and under `results:` where results go. Without `results:` it is
    a silent trial. With --notify, your command runs for each flagged film.
    """
    # Films are scored side by side, and PyTorch's and NumPy's own threads would only wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        from cxrfed.client.hospital import Hospital
        from cxrfed.client.listening.service import Listener
        from cxrfed.client.state import StateFolder

        listener = Listener(Hospital(StateFolder(state), site), device, notify)
        with listener.running():
            listener.watch()
    except KeyboardInterrupt:
        log.info("Stopped. What still waits is kept for the next start.")
