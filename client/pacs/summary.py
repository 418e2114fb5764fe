"""What a pull found, for the terminal, for scripts, and as a list of all that gave no film."""

from collections import Counter
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, Self

from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.images.film import OPTED_OUT
from cxrfed.client.pacs.fetching import FetchCounts
from cxrfed.client.pacs.questions import PacsQuery
from cxrfed.client.patients.pulled import NOT_PULLED_COLUMNS, PulledFilms
from cxrfed.common.spreadsheet import as_csv
from cxrfed.common.storage import write_whole
from cxrfed.common.terminal import duration, one_line

FILMS = "with films"
NO_FILM = "no frontal chest film"
NO_STUDY = "no study near the date"
UNKNOWN = "not in the PACS"
FAILED = "failed"
_OUTCOMES = (FILMS, NO_FILM, NO_STUDY, UNKNOWN, OPTED_OUT, FAILED)
_EXAMPLES = 3
_CAUSES = 10


@dataclass(frozen=True, slots=True)
class NotPulled:
    outcome: str
    why: str = ""
    row: str = ""
    patient_id: str = ""
    number: str = ""
    study_uid: str = ""

    @classmethod
    def of(cls, question: PacsQuery, outcome: str, why: str = "", study_uid: str = "") -> Self:
        number = question.uid or next(iter(question.accessions), "")
        return cls(outcome, why, question.where, next(iter(question.patient_ids), ""), number, study_uid)

    @property
    def name(self) -> str:
        return self.row or (self.patient_id and f"patient {self.patient_id}")


def write_not_pulled(file: Path, entries: list[NotPulled]) -> None:
    write_whole(file, as_csv(NOT_PULLED_COLUMNS, map(astuple, entries)), private=True)


@dataclass(frozen=True)
class PullSummary:
    settings: PacsSettings
    dry_run: bool
    outcomes: Counter[str]  # of patients, or of rows that name a study
    tally: FetchCounts
    failures: list[NotPulled]
    requests: int
    store: PulledFilms

    def as_json(self) -> dict[str, Any]:
        return {
            "dry_run": self.dry_run,
            "asked": {outcome: self.outcomes[outcome] for outcome in _OUTCOMES},
            "new": self.tally.new,
            "uncounted": self.tally.unlisted,
            "bytes": self.tally.bytes,
            "erased": self.tally.erased,
            "held": self.store.count_films(),
            "passed_over": dict(self.tally.passed_over.most_common()),
            "failures": len(self.failures),
            "requests": self.requests,
            "folder": str(self.store.root.absolute()),
            "report": str(self.store.report_file.absolute()),
        }

    def lines(self) -> list[str]:
        tally, held = self.tally, self.store.count_films()
        asked = ", ".join(f"{self.outcomes[outcome]:,} {outcome}" for outcome in _OUTCOMES if self.outcomes[outcome])
        lines = [f"Patients or studies asked for: {asked}."]
        if tally.passed_over:
            reasons = ", ".join(f"{why} {count:,}" for why, count in tally.passed_over.most_common())
            lines.append(f"Series or images passed over: {reasons}.")
        if self.dry_run:
            least = duration((self.requests + tally.new + tally.unlisted) / self.settings.rate)
            lines.append(f"Would fetch {tally.new:,} films, in at least {least}. {held:,} are held already.")
            if tally.unlisted:
                lines.append(f"Would also fetch {tally.unlisted:,} series or studies that the PACS lists only in part.")
        else:
            lines.append(f"Fetched {tally.new:,} films ({tally.bytes / 1e6:,.1f} MB). {held:,} are held in all.")
        if tally.erased:
            lines.append(
                f"Erased {tally.erased:,} films: opted out, withdrawn or rejected at the PACS, or `issuer` is new."
            )
        if self.outcomes[UNKNOWN] > self.outcomes.total() / 2:
            lines.append(
                "Most are not in the PACS. If the sheet has lost leading zeros, give `id_digits` or `accession_digits` "
                "under `pacs:` in site.yaml."
            )
        lines += self._failure_lines()
        if self.failures or any(self.outcomes[outcome] for outcome in (NO_FILM, NO_STUDY, UNKNOWN)):
            lines.append(f"All that gave no film is listed in {self.store.report_file}.")
        return [one_line(line) for line in lines]

    def _failure_lines(self) -> list[str]:
        names: dict[str, list[str]] = {}
        for failure in self.failures:
            names.setdefault(failure.why, []).append(failure.name)
        lines = []
        for why, failed in sorted(names.items(), key=lambda item: -len(item[1]))[:_CAUSES]:
            examples = ", ".join(list(dict.fromkeys(filter(None, failed)))[:_EXAMPLES])
            lines.append(f"{len(failed):,} failed{f' (such as {examples})' if examples else ''}: {why.rstrip('.')}.")
        if self.failures:
            lines.append("The same command tries these again.")
        return lines
