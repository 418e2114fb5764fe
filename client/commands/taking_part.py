"""Joining a federation."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cxrfed.client.commands.options import Device, SiteArgument, StateOption
from cxrfed.common.notify import NotifyCommand
from cxrfed.common.systemd import Root, install_units
from cxrfed.common.terminal import one_line

log = logging.getLogger(__name__)
app = typer.Typer()


@app.command()
def run(
    site: SiteArgument,
    kit: Annotated[
        list[Path],
        Option(
            help="The file from the coordinator, with its address and usually your key. Give one for each federation."
        ),
    ],
    once: Annotated[
        bool, Option("--once", help="Exit after one run of each federation. Default: stay up for the next.")
    ] = False,
    key: Annotated[
        list[Path] | None,
        Option("--key", metavar="KEY", help="The private key that `keygen` made: one, or one for each --kit."),
    ] = None,
    state: StateOption = None,
    device: Device = "auto",
    notify: NotifyCommand = None,
) -> None:
    """Connect to the coordinator, and take part in its runs.

    With --notify, your command runs whenever a study waits for your approval.
    """
    try:
        from cxrfed.client.service import serve
        from cxrfed.client.state import StateFolder

        serve(site, kit, key or [], StateFolder(state), device, once=once, notify=notify)
    except KeyboardInterrupt:
        log.info("Stopped. The same command rejoins.")


@app.command()
def keygen(key: Annotated[Path, Argument(help="Where to write the private key.")]) -> None:
    """Make your own key, so that the coordinator never has it. Send the coordinator only KEY.pub."""
    from cxrfed.common.kit import write_key_pair

    print(one_line(f"Send {write_key_pair(key)} to the coordinator. Keep {key} here, and pass it as --key."))


@app.command()
def write_units(root: Root = Path("/")) -> None:
    """Install the client's systemd units, and the script /usr/local/bin/flwr-client. Run it as root."""
    install_units("flwr-client", root)
