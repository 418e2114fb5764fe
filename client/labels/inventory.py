"""What a site holds, and what is wrong with it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from cxrfed.client.images.film import Entry
from cxrfed.client.labels.reading import Reading
from cxrfed.client.labels.sheets import Row


def person_with_id(patient: str) -> bytes:
    return b"id " + patient.encode(errors="surrogatepass")


@dataclass(slots=True)
class Film:
    entry: Entry
    row: Row
    labels: tuple[int, ...]  # one for each topic of the task, or UNKNOWN
    patient: str  # as `normal_id` spells it; empty if unknown
    view: str
    split: str  # empty until it is assigned
    may_validate: bool
    sex: str = ""
    age: float | None = None
    study: str = ""  # set where it is all that ties this film to another
    corrected: bool = False  # by the `corrections:` sheet, which may also have confirmed its label

    @property
    def group(self) -> str:
        return self.row.group

    @property
    def name(self) -> str:
        return f"{self.entry.name} ({self.row.where})" if self.row.where else self.entry.name

    @property
    def person(self) -> bytes:
        """Without a patient id, a film is known by its study, or by its pixels so that renaming does not move it."""
        if self.patient:
            return person_with_id(self.patient)
        return b"study " + self.study.encode(errors="surrogatepass") if self.study else b"film " + self.entry.digest


@dataclass(frozen=True, slots=True)
class Remark:
    file: str
    why: str


@dataclass(frozen=True, slots=True)
class Problem(Remark):
    # Either way the film is not among the usable ones.
    stops_training: bool = True
    cause: str = "unusable settings or sheet"  # a few words, the same for all problems of a kind

    @classmethod
    def from_line(cls, line: str, site: Path) -> "Problem":
        """From a line of an InputError, which starts with the file's path."""
        file, _, why = line.partition(": ")
        return cls(str(Path(file).relative_to(site)) if Path(file).is_relative_to(site) else file, why)


@dataclass
class Inventory:
    films: list[Film] = field(default_factory=list)
    skipped: list[Remark] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubted: dict[str, tuple[str, str]] = field(default_factory=dict)  # labelled, but left out: the label, and why
    sheets: list[dict[str, object]] = field(default_factory=list)  # each with the header that was found
    unknown_words: Counter[str] = field(default_factory=Counter)  # with how many rows or files have each
    held_in_earlier_split: int = 0  # patients whom the labels would move

    def causes(self) -> Counter[str]:
        """The files that are not used, each under one cause."""
        skipped = {each.file: each.why for each in self.skipped}
        return Counter((skipped | {each.file: each.cause for each in self.problems}).values())

    def report(self, file: str, row: Row, cause: str, why: str, *, stops: bool = True) -> None:
        self.problems.append(Problem(file, f"{row.where}: {why}" if row.where not in ("", file) else why, stops, cause))

    def report_reading(self, file: str, row: Row, reading: Reading) -> None:
        self.unknown_words.update(reading.unknown_words)
        self.report(file, row, reading.cause, reading.flaw)

    def report_mixed(self, group: list[Film], value: Callable[[Film], str], cause: str, why: str) -> set[int]:
        """If films that should agree do not, report each beside one that differs. Returns the `id` of each."""
        examples = {value(film): film for film in group if value(film)}
        if len(examples) < 2:
            return set()
        for film in group:
            other = next(example for key, example in examples.items() if key != value(film))
            text = why.format(mine=value(film) or "none", other=other.name, theirs=value(other))
            self.report(film.entry.name, film.row, cause, text)
        return set(map(id, group))


def by_cause(problems: Iterable[Problem]) -> dict[str, list[Problem]]:
    """Those that stop training come first."""
    groups = defaultdict(list)
    for problem in sorted(problems, key=lambda problem: not problem.stops_training):
        groups[problem.cause].append(problem)
    return groups
