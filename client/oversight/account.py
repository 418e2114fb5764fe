"""Which ledger a client writes to, and `flwr-client ledger`."""

from pathlib import Path
from typing import Any

from cxrfed.client.config.policy import Policy
from cxrfed.client.config.site_file import read_site_file
from cxrfed.client.oversight.activity import has_served
from cxrfed.client.oversight.ledger import Ledger, LedgerError, summarise
from cxrfed.client.state import OTHER_STATE, StateFolder
from cxrfed.common.errors import InputError
from cxrfed.common.storage import private_folder, write_whole
from cxrfed.common.terminal import one_line, print_table


def _named(site: Path, policy: Policy) -> Ledger | None:
    return (
        Ledger(site / Path(policy.ledger).expanduser(), policy.epsilon_limit, policy.delta) if policy.ledger else None
    )


def _last_used(state: StateFolder) -> Ledger | None:
    return Ledger(Path(state.ledger_note.read_text("utf-8"))) if state.ledger_note.exists() else None


def open_ledger(site: Path, policy: Policy, state: StateFolder) -> Ledger:
    """The one that site.yaml names, or else the state folder's, which is made on first use only."""
    private_folder(state.folder)
    last = _last_used(state)
    if ledger := _named(site, policy):
        if not ledger.path.exists():
            raise LedgerError(
                f"{ledger.path}: the ledger is missing. Restore it from a backup, or, if this site has never had "
                "one, make it with `flwr-client ledger --site SITE --create`."
            )
    else:
        ledger = Ledger(last.path if last else state.ledger, None, policy.delta)
        if not last:
            ledger.create()
    # `--create` may have been run with another state folder, or before the last run here.
    earlier = last.read().releases if last and last.path == state.ledger.resolve() != ledger.path else []
    with ledger.changing() as account:
        known = set(account.releases)
        account.releases[:0] = [release for release in earlier if release not in known]
        write_whole(state.ledger_note, str(ledger.path), private=True)
    return ledger


def _ledger_of(site: Path | None, state: StateFolder) -> Ledger:
    """The state folder's ledger, if a client has really used it."""
    folder = state.folder.absolute()
    ledger = _last_used(state)
    if not ledger:
        raise InputError(f"{folder}: holds no ledger, since no client has run from it. {OTHER_STATE}")
    if site and not has_served(state, site):
        raise InputError(f"{folder}: no client has served {site} from this folder. {OTHER_STATE}")
    return ledger


def read_account(site: Path | None, state: StateFolder, *, create: bool) -> dict[str, Any]:
    named = _named(site, read_site_file(site).policy) if site else None
    if create:
        if not named:
            raise InputError("--create: needs --site, with `policy.ledger` set in its site.yaml.")
        # What was spent before the ledger had a name still counts.
        last = _last_used(state)
        if not named.create(last.read().releases if last else ()):
            raise InputError(f"{named.path}: exists, and was kept.")
    ledger = named or _ledger_of(site, state)
    account = ledger.read()
    if named:
        account.limit = named.limit
        account.delta = named.delta
    return summarise(account) | {"ledger": str(ledger.path)}


def print_account(summary: dict[str, Any]) -> None:
    def shown(epsilon: float | None) -> str:
        return "unbounded (sent without differential privacy)" if epsilon is None else f"{epsilon:.2f}"

    limit = "no limit" if summary["limit"] is None else f"limit {summary['limit']:g}"
    print(one_line(f"Ledger: {summary['ledger']}"))
    print(f"ε spent: {shown(summary['epsilon'])}, at δ = {summary['delta']:g}; {limit}")
    if summary["runs"]:
        print_table(["run", "its own ε"], ([run, shown(epsilon)] for run, epsilon in summary["runs"].items()))
