"""From rows and files to labelled films."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.images.archives import unpacked_name
from cxrfed.client.images.demographics import read_age, read_sex
from cxrfed.client.images.film import STRAY, Entry, why_not_frontal
from cxrfed.client.labels.corrections import Correction, CorrectionReader, is_filled_in
from cxrfed.client.labels.headers import FILM_COLUMNS
from cxrfed.client.labels.identifiers import is_rounded, normal_id
from cxrfed.client.labels.inventory import Film, Inventory, Problem, Remark
from cxrfed.client.labels.matching import Match, Matcher, tidy_path
from cxrfed.client.labels.reading import MAPPED_TO_SKIP, NOTHING_KNOWN, LabelReader
from cxrfed.client.labels.sheets import FILTERED, Row
from cxrfed.client.labels.tables import read_text
from cxrfed.client.labels.vocabulary import DRAW, Vocabulary
from cxrfed.client.labels.words import Statement, word_key
from cxrfed.common.task.task import UNKNOWN


def rows_from_folders(entries: Iterable[Entry], site_file: SiteFile, vocabulary: Vocabulary) -> Iterator[Row]:
    meanings: dict[str, tuple[str, str, bool]] = {}
    for entry in entries:
        parent = "" if site_file.pacs else unpacked_name(entry.name).rpartition("/")[0]  # those folders are hashes
        if parent not in meanings:
            folders = parent.split("/") if parent else []
            meanings[parent] = (*vocabulary.folder_meaning(folders), any(map(vocabulary.skips, folders)))
        label, split, skipped = meanings[parent]
        if (site_file.label or label) and not entry.skipped:
            word, skip = site_file.label or label, MAPPED_TO_SKIP if skipped else ""
            said = (Statement((word,), is_list=False),)
            yield Row("", entry.name, label=word, statements=said, split=split, skip=skip, may_validate=True)


class Labeller:
    """Fills `inventory`: each file ends up as a film, as skipped, or as a problem."""

    def __init__(self, inventory: Inventory, entries: Sequence[Entry], reader: LabelReader) -> None:
        self._inventory, self._entries = inventory, entries
        self._reader, self._vocabulary, self._site_file = reader, reader.vocabulary, reader.vocabulary.site_file
        self._matcher = Matcher(entries, self._site_file)
        self._listed_splits: dict[str, set[str]] = defaultdict(set)
        self._patient_splits: dict[str, set[str]] = defaultdict(set)
        self.claimed: set[str] = set()
        self._unknown = (UNKNOWN,) * len(reader.task.topics)
        self._corrections: dict[bytes, list[Correction]] = defaultdict(list)  # by picture, so that copies agree
        self._to_correct: dict[str, tuple[Entry, Row]] = {}  # the files that they name, until another sheet does

    def take_corrections(self, rows: Sequence[Row]) -> None:
        """Before any other sheet. A row that is not filled in changes nothing, and a later row outranks an earlier."""
        rows = [row for row in rows if row.flaw or is_filled_in(row)]
        reader = CorrectionReader(self._vocabulary, rows, self._reader.left_out)
        for row, match in zip(rows, self._matcher.find_all(rows)[0]):
            if row.skip and not match.entries:
                continue
            correction, name = reader.read(row), row.film or row.where
            flaws = [("malformed row", row.flaw)] if row.flaw else [*self._match_flaws(row, match, set())]
            if correction.reading.flaw:
                flaws.append(("unusable correction", correction.reading.flaw))
            for cause, why in flaws:
                # A PACS's films are erased without anybody's touching the sheet.
                is_gone = cause == "missing film" and self._site_file.pacs
                self._inventory.report(name, row, cause, why, stops=not is_gone)
            for entry in match.entries if not flaws else ():
                if entry.digest and not entry.skipped:
                    self._corrections[entry.digest].append(correction)
                    self._to_correct[entry.name] = entry, row

    def take_split_list(self, path: Path, split: str) -> None:
        names = [line.strip(' \t"') for line in read_text(path, self._site_file.encoding).splitlines()]
        matches = [self._matcher.find(Row("", name)) for name in names if name]
        found = [entry for match in matches if not match.is_ambiguous for entry in match.entries]
        for entry in found:
            self._listed_splits[entry.name].add(split)
        if not found:
            self._inventory.warnings.append(
                f"{path.name} was read as the list of {split} films, and names none here. If it is a table with a "
                "split column, name it as `split_table:` in site.yaml."
            )

    def take_split_table(self, path: Path, rows: Sequence[Row]) -> None:
        """By the first of its columns that finds any film, or else by patient."""
        rows = [row for row in rows if row.split]
        for column in FILM_COLUMNS:
            named = [row for row in rows if getattr(row, column)]
            matches, _ = self._matcher.find_all([Row("", **{column: getattr(row, column)}) for row in named])
            found = {
                (match, row.split) for row, match in zip(named, matches) if match.entries and not match.is_ambiguous
            }
            for match, split in found:
                for entry in match.entries:
                    self._listed_splits[entry.name].add(split)
            if found:
                return
        for row in rows:
            if patient := normal_id(row.patient_id):
                self._patient_splits[patient].add(row.split)
        if not self._patient_splits:
            self._inventory.warnings.append(f"{path.name} was read as a table of splits, and names no film here.")

    def take_rows(self, rows: Sequence[Row]) -> None:
        matches, how = self._matcher.find_all(rows)
        self._inventory.warnings += filter(None, [how])
        contested = _contested(rows, matches)
        pictures = {}
        for match in set(matches):
            self.claimed.update(entry.name for entry in match.entries)
            pictures[match] = [entry for entry in match.entries if not entry.skipped or entry.skipped == STRAY]
        for row, match in zip(rows, matches):
            if row.flaw:
                self._inventory.report(row.film or row.where, row, "malformed row", row.flaw)
            else:
                self._take_row(row, match, pictures[match], contested)

    def _take_row(self, row: Row, match: Match, pictures: list[Entry], contested: set[str]) -> None:
        if match.entries and not pictures:
            return
        reading = self._reader.read(row.said)
        ruled_out = FILTERED if row.skip == FILTERED else why_not_frontal(row.view, row.modality)
        if corrected := [entry for entry in pictures if entry.digest in self._corrections]:
            if not ruled_out and not any(self._match_flaws(row, match, contested)):
                for entry in corrected:
                    labels = reading.labels if reading.labels and not row.skip else self._unknown
                    self.add(entry, row, labels, study=normal_id(row.file) if len(pictures) > 1 else "")
                if len(corrected) == len(pictures):
                    return
                pictures = [entry for entry in pictures if entry not in corrected]
            elif ruled_out and (row.skip or len(match.entries) == 1):
                for entry in corrected:
                    self._to_correct.pop(entry.name, None)
        if skip := row.skip or ruled_out or reading.skip:
            # A study's frontal film may have a row of its own.
            names = [entry.name for entry in pictures] if len(match.entries) == 1 else []
            self._inventory.skipped += [Remark(name, skip) for name in names or [row.film]]
            return
        flaws = [*self._match_flaws(row, match, contested)]
        name = pictures[0].name if len(match.entries) == 1 else row.film or row.where
        for cause, why in flaws:
            self._inventory.report(name, row, cause, why)
        if reading.flaw:
            self._inventory.report_reading(name, row, reading)
        elif not flaws:
            for entry in pictures:
                self.add(entry, row, reading.labels, study=normal_id(row.file) if len(pictures) > 1 else "")

    def _match_flaws(self, row: Row, match: Match, contested: set[str]) -> Iterator[tuple[str, str]]:
        if not row.film:
            yield "row without a film", "names no film. Fill in the file, or remove the row."
        elif not match.entries and is_rounded(row.film):
            yield "rounded number", "has lost digits in a spreadsheet. Export that column as text."
        elif not match.entries:
            remedy = "Run `flwr-client pull`" if self._site_file.pacs and not row.is_correction else "Add the film"
            why = f"is missing: no file matches the row. {remedy}, or correct or remove the row."
            if namesake := row.file and self._matcher.namesake(row):
                why += f" {namesake.name} has the same name, but in another folder."
            yield "missing film", why
        elif match.is_ambiguous:
            first, second = (entry.name for entry in match.entries[:2])
            yield (
                "ambiguous row",
                f"is ambiguous: it matches {first} and {second}. Give the film's path or its own UID.",
            )
        elif match.entries[0].name in contested:
            yield "ambiguous row", "is ambiguous: rows with other folders end in this path too. Correct the rows."
        elif row.file and row.accession:
            own = match.entries[0].header.accession
            if own and normal_id(own) != normal_id(row.accession) and self._matcher.has_accession(row.accession):
                why = f"gives the accession number of another study; the film's is {own}. Correct the row."
                yield "another study's number", why

    def add(self, entry: Entry, row: Row, labels: tuple[int, ...], study: str = "") -> None:
        """A file that has its label becomes a film, unless something else is wrong with it."""
        inventory, header = self._inventory, entry.header
        self._to_correct.pop(entry.name, None)
        if corrections := self._corrections.get(entry.digest):
            for correction in corrections:
                labels = correction.applied_to(labels)
            last = corrections[-1]
            row = replace(row, statements=last.row.said)
            if skip := last.reading.skip or (NOTHING_KNOWN if labels == self._unknown else ""):
                inventory.skipped.append(Remark(entry.name, skip))
                return
        if entry.refused or entry.skipped:
            why = entry.refused or "is not a DICOM, PNG, JPEG or TIFF file. Export it again, or remove the row."
            inventory.report(entry.name, row, "unreadable film", why)
            return
        if entry.doubt:
            inventory.doubted[entry.name] = self._reader.task.describe(labels), entry.doubt
            return
        patient = normal_id(row.patient_id) or normal_id(self._site_file.extract("patient_id", entry.name))
        words = {row.split} if row.split else self._listed_splits.get(entry.name)
        words = words or self._patient_splits.get(patient) or self._patient_splits.get(normal_id(header.patient))
        words = words or {self._site_file.extract("split", entry.name)}
        if len(words) > 1:
            why = f"is in the lists for {' and '.join(sorted(words))}. Keep it in one."
            inventory.report(entry.name, row, "film in two split lists", why)
            return
        (word,) = words
        split = self._vocabulary.split(word) if word else ""
        if split is None:
            why = f"has the unknown split {word!r}. Use train, val or test, or set `splits:` in site.yaml."
            inventory.report(entry.name, row, "unknown split", why)
            return
        film = Film(
            entry,
            row,
            labels,
            patient,
            view=word_key(row.view or header.view).upper().replace(".", ""),
            split="" if split == DRAW else split,
            may_validate=row.may_validate or not row.split,
            sex=read_sex(row.sex or header.sex),
            age=read_age(row.age or header.age),
            study=study,
            corrected=bool(corrections),
        )
        inventory.films.append(film)

    def account_for_the_rest(self, *, labels_were_read: bool) -> None:
        self._inventory.skipped = [each for each in self._inventory.skipped if each.file not in self._to_correct]
        for entry, row in list(self._to_correct.values()):
            self.claimed.add(entry.name)
            self.add(entry, row, self._unknown)
        named = {finding.file for finding in self._inventory.skipped}
        for entry in self._entries:
            if entry.skipped or (entry.doubt and entry.name not in named):
                self._inventory.skipped.append(Remark(entry.name, entry.skipped or entry.doubt))
            elif entry.name in self.claimed:
                continue
            elif entry.refused:
                self._inventory.problems.append(Problem(entry.name, entry.refused, False, "unreadable file"))
            elif self._site_file.listen and self._site_file.pacs:
                self._inventory.skipped.append(Remark(entry.name, "no label yet"))  # most films that `listen` keeps
            elif labels_were_read:
                why = "has no label, so it is not used. Label it, or list it under `exclude:` in site.yaml."
                self._inventory.problems.append(Problem(entry.name, why, False, "film without a label"))


def _contested(rows: Sequence[Row], matches: Sequence[Match]) -> set[str]:
    """Files that paths through different folders lead to, such as IM1 for both PT1/IM1 and PT2/IM1."""
    folders = defaultdict(set)
    for row, match in zip(rows, matches):
        if len(match.entries) == 1 and row.file != match.entries[0].name:
            folder = tidy_path(row.file).casefold().rpartition("/")[0]
            if folder.count("/") + bool(folder) > match.entries[0].name.count("/"):
                folders[match.entries[0].name].add(folder)
    return {name for name, each in folders.items() if len(each) > 1}
