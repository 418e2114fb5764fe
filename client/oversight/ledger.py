"""The hospital's account of the privacy that it has spent."""

import datetime
import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from cxrfed.client.refusal import Refuse
from cxrfed.common.errors import InputError
from cxrfed.common.privacy import accounting
from cxrfed.common.privacy.accounting import Mechanism
from cxrfed.common.protocol.messages import Code
from cxrfed.common.storage import read_record, to_plain, write_record

_REMEDY = "Restore it from a backup. Nothing is sent without it, and it is never started afresh."


class LedgerError(InputError):
    """Stops the client."""


@dataclass(frozen=True)
class Release:
    time: str
    run: str
    site: str
    kind: str
    split: str = ""
    division: str = ""  # a hash of which patient was in which split
    noise_multiplier: float | None = None  # None: sent without differential privacy
    sample_rate: float = 1.0
    reply: str = ""  # names the stored reply


@dataclass
class Account:
    delta: float = 1e-5
    limit: float | None = None
    releases: list[Release] = field(default_factory=list)
    sha256: str = ""

    def checksum(self) -> str:
        return hashlib.sha256(json.dumps(to_plain(self) | {"sha256": ""}, sort_keys=True).encode()).hexdigest()


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def spent(releases: Sequence[Release], delta: float, more: np.ndarray | float = 0.0) -> float:
    """Splits of one division hold different patients, so only its dearest split counts. All else adds up."""
    groups: dict[tuple[str, ...], dict[str, list[Mechanism]]] = defaultdict(lambda: defaultdict(list))
    for release in releases:
        if release.noise_multiplier is None:
            return float("inf")
        mechanism = Mechanism(release.noise_multiplier, release.sample_rate)
        groups[release.run, release.site, release.division][release.split].append(mechanism)
    costs = [np.max([accounting.total_cost(each) for each in splits.values()], axis=0) for splits in groups.values()]
    return accounting.epsilon(sum(costs, accounting.total_cost([])) + more, delta)


class Ledger:
    def __init__(self, path: Path, limit: float | None = None, delta: float = 1e-5) -> None:
        self.path, self.limit, self.delta = path.resolve(), limit, delta

    def read(self) -> Account:
        try:
            account = read_record(self.path, Account, _REMEDY)
        except InputError as error:
            raise LedgerError(*error.lines) from error
        if account.sha256 != account.checksum():
            raise LedgerError(f"{self.path}: the ledger has been changed or damaged. {_REMEDY}")
        return account

    def _write(self, account: Account) -> None:
        account.delta, account.limit = self.delta, self.limit
        account.sha256 = account.checksum()
        write_record(self.path, account, private=True)

    def _lock(self) -> FileLock:
        return FileLock(self.path.with_name(f"{self.path.name}.lock"))

    def create(self, releases: Sequence[Release] = ()) -> bool:
        """False if there is one already."""
        with self._lock():
            if not (existed := self.path.exists()):
                self._write(Account(releases=list(releases)))
        return not existed

    @contextmanager
    def changing(self) -> Iterator[Account]:
        """One client at a time. The change is on disk when the block ends."""
        with self._lock():
            account = self.read()
            yield account
            self._write(account)

    def check_room(self, releases: Sequence[Release], more: np.ndarray | float = 0.0) -> None:
        if self.limit is not None and (total := spent(releases, self.delta, more)) > self.limit:
            raise Refuse(Code.OVER_LIMIT, f"ε would come to {total:.2f}; site.yaml's epsilon_limit is {self.limit:g}.")

    def record_unbounded(self, run: str, site: str) -> None:
        with self.changing() as account:
            if not any((each.run, each.site, each.noise_multiplier) == (run, site, None) for each in account.releases):
                account.releases.append(Release(now(), run, site, "without differential privacy"))
                self.check_room(account.releases)

    def record(self, release: Release, check: Callable[[list[Release]], None] | None = None) -> None:
        """Nothing is recorded if `check` refuses the releases as they would then be."""
        with self.changing() as account:
            account.releases.append(release)
            if check:
                check(account.releases)
            self.check_room(account.releases)


def summarise(account: Account) -> dict[str, Any]:
    def finite(releases: Sequence[Release]) -> float | None:
        total = spent(releases, account.delta)
        return total if np.isfinite(total) else None

    runs = defaultdict(list)
    for release in account.releases:
        runs[release.run].append(release)
    total = finite(account.releases)
    return {
        "epsilon": total,
        "unbounded": total is None,
        "delta": account.delta,
        "limit": account.limit,
        "runs": {run: finite(releases) for run, releases in runs.items()},
        "releases": to_plain(account)["releases"],
    }
