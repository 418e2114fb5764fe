"""Finding studies and their radiographs, without taking a capped reply for a whole one.

Many archives cut a reply at a fixed length and do not say so. A reply counts as whole if it has as many matches as the
level above announced, or is shorter than one that the PACS has given. Any other is checked by narrower questions.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import date
from itertools import islice

from pydicom import Dataset, FileMetaDataset
from pydicom.uid import KeyObjectSelectionDocumentStorage

from cxrfed.client.images import tags
from cxrfed.client.images.film import OTHER_MODALITY
from cxrfed.client.labels.dates import read_date
from cxrfed.client.pacs.archive import (
    UNIQUE_KEYS,
    Archive,
    Declined,
    FindReply,
    Keys,
    Level,
    Match,
    NotServed,
    Place,
    Unavailable,
    is_uid,
)
from cxrfed.client.pacs.pacing import Pacer
from cxrfed.client.pacs.questions import PacsQuery, as_pattern, is_same

# How many known studies are asked for at once, to learn how long a reply can be. Their UIDs must fit in a URL.
_PROBE = 25
_ANY_DAY, _ANY_SECOND = (date(1800, 1, 1).toordinal(), date(2999, 12, 31).toordinal()), (0, 24 * 3600 - 1)
# These keys only narrow a reply, which is sifted here in any case. Those that archives refuse most come first.
_NARROWING = ("StudyTime", "ModalitiesInStudy", "StudyDate", "Modality")


@dataclass
class FoundStudies:
    matches: dict[str, Match] = field(default_factory=dict)  # by UID
    may_be_more: bool = False


@dataclass
class Contents:
    """What a study holds."""

    films: list[Place] = field(default_factory=list)  # instances that may be frontal chest films
    unlisted: list[Place] = field(default_factory=list)  # series, or the study, to be retrieved whole
    passed_over: dict[str, str] = field(default_factory=dict)  # by series or instance UID: why
    notes: list[Place] = field(default_factory=list)  # key object selections, which may reject films


def is_note(header: Match | Dataset) -> bool:
    return header.get("Modality") == "KO" or header.get("SOPClassUID") == KeyObjectSelectionDocumentStorage


def count_in(match: Match, keyword: str) -> int | None:
    """These counts are optional, and some archives give 0 for unknown."""
    text = match[keyword]
    return (int(text) or None) if text.isdecimal() and len(text) < 10 else None


class Search:
    def __init__(self, archive: Archive, pacer: Pacer, modalities: tuple[str, ...], earlier: list[str]) -> None:
        """`earlier` are UIDs of studies that an earlier pull found."""
        self._archive, self._pacer, self._modalities = archive, pacer, modalities
        self._earlier = earlier
        self._known: dict[str, None] = {}  # studies that this pull has seen
        self._probed = 0
        self._longest: Counter[Level] = Counter()
        self._caps_silently = False
        self._uid_level: Level = "STUDY"
        self._refused: set[str] = set()  # keys and levels

    @property
    def knows_a_study(self) -> bool:
        return bool(self._known or self._earlier)

    def finds_known_study(self) -> bool:
        """The control for empty replies: whether the PACS, just now, finds a study that it is known to hold."""
        return any(self.study(uid) for uid in [*islice(self._known, 3), *self._earlier])

    def answers(self) -> bool:
        """One question without retries, to tell a PACS that is away from one that fails on a single film."""
        try:
            uid = next(iter([*self._known, *self._earlier]), None)
            return bool(uid and self._archive.find("STUDY", {"StudyInstanceUID": uid}).matches)
        except NotServed:
            return False

    def _find(self, level: Level, keys: Keys, most_rows: int | None = None) -> FindReply:
        keys = {keyword: value for keyword, value in keys.items() if keyword not in self._refused}
        try:
            reply = self._pacer.retrying(lambda: self._archive.find(level, keys, most_rows))
        except Declined:
            if not (suspect := next((keyword for keyword in _NARROWING if keyword in keys), None)):
                raise
            reply = self._find(level, {keyword: keys[keyword] for keyword in keys if keyword != suspect})
            self._refused.add(suspect)
        uids = [match[UNIQUE_KEYS[level]] for match in reply.matches]
        if not all(map(is_uid, uids)):
            raise NotServed(f"the PACS gave a match without a usable {UNIQUE_KEYS[level]}")
        self._longest[level] = max(self._longest[level], len(uids) + reply.repeats)
        if level == "STUDY":
            self._known.update(dict.fromkeys(uids[: max(_PROBE - len(self._known), 0)]))
        return reply

    def _is_whole(self, level: Level, reply: FindReply, announced: int | None = None) -> bool:
        length, rows = len(reply.matches), len(reply.matches) + reply.repeats
        if announced is not None and length >= announced:
            return True
        if reply.capped or announced is not None:
            return False
        if level == "STUDY" and self._longest[level] <= rows and length < len(self._known) > self._probed:
            self._probe()
        return rows == 0 or rows < self._longest[level]

    def _probe(self) -> None:
        """List of UID matching (PS3.4 C.2.2.2.2) gives a long reply without touching another patient."""
        self._probed = len(self._known)
        try:
            reply = self._find("STUDY", {"StudyInstanceUID": list(self._known)})
            # A PACS that ignores lists gives one match, or none.
            self._caps_silently |= 1 < len(reply.matches) < self._probed and not reply.capped
        except NotServed:
            self._probed = _PROBE

    def study(self, uid: str) -> Match | None:
        matches = self._find("STUDY", {"StudyInstanceUID": uid}).matches
        return next((match for match in matches if match["StudyInstanceUID"] == uid), None)

    def studies(self, question: PacsQuery) -> FoundStudies:
        found = FoundStudies()
        if question.keyword == "StudyInstanceUID":
            study = self._study_holding(question.uid)
            return FoundStudies({study["StudyInstanceUID"]: study} if study else {})
        windows = question.windows
        days = (windows[0][0].toordinal(), windows[-1][1].toordinal()) if windows else _ANY_DAY
        for value in question.values:
            some = self._between({question.keyword: as_pattern(value)}, "StudyDate", *days)
            found.may_be_more |= some.may_be_more
            for uid, match in some.matches.items():
                if is_same(match[question.keyword], value) and question.covers(read_date(match["StudyDate"])):
                    found.matches[uid] = match
        return found

    def studies_between(self, first: date, last: date) -> FoundStudies:
        """Every patient's that may hold a radiograph."""
        found = FoundStudies()
        for modality in self._modalities:
            some = self._between({"ModalitiesInStudy": modality}, "StudyDate", first.toordinal(), last.toordinal())
            found.may_be_more |= some.may_be_more
            for uid, match in some.matches.items():
                if (day := read_date(match["StudyDate"])) and first <= day <= last:
                    found.matches[uid] = match
            if "ModalitiesInStudy" in self._refused:
                break
        return found

    def stop_asking_by_date(self) -> None:
        self._refused.add("StudyDate")

    def days_of_patient(self, question: PacsQuery) -> list[date | None]:
        """Asked without a date, as a second opinion on an empty reply. The list may be capped."""
        return [
            read_date(match["StudyDate"])
            for value in question.values
            for match in self._find("STUDY", {"PatientID": as_pattern(value)}).matches
            if is_same(match["PatientID"], value)
        ]

    def _study_holding(self, uid: str) -> Match | None:
        """A sheet does not say whether its UIDs are of studies, series or instances, but it keeps to one kind."""
        if not is_uid(uid):
            raise NotServed("it is no UID")
        for level in sorted(UNIQUE_KEYS, key=lambda level: level != self._uid_level):
            try:
                matches = self._find(level, {UNIQUE_KEYS[level]: uid}).matches
            except NotServed as fault:
                if level == "STUDY" or type(fault) is not Declined:
                    raise
                raise NotServed(
                    f"it is no study's UID, and the PACS does not search by other UIDs alone ({fault}). Add a column "
                    "of accession numbers"
                ) from None
            for match in matches:
                if match[UNIQUE_KEYS[level]] == uid and is_uid(match["StudyInstanceUID"]):
                    self._uid_level = level
                    return match if level == "STUDY" else self.study(match["StudyInstanceUID"])
        return None

    def _between(self, keys: dict[str, str], keyword: str, first: int, last: int) -> FoundStudies:
        """A doubtful reply is split at one of its days: before it, on it, and after it. So is a day, by seconds."""
        if first > last:
            return FoundStudies()
        if (first, last) != _ANY_DAY:
            keys = keys | {keyword: _range(keyword, first, last)}
        reply = self._find("STUDY", keys)
        merged = FoundStudies({match["StudyInstanceUID"]: match for match in reply.matches})
        if self._is_whole("STUDY", reply):
            return merged
        if keyword == "StudyDate" and first == last:
            keyword, (first, last) = "StudyTime", _ANY_SECOND
        points = (_point(keyword, match[keyword]) for match in reply.matches)
        inside = sorted(point for point in points if point is not None and first <= point <= last)
        if not inside or first == last or keyword in self._refused:
            return FoundStudies(merged.matches, may_be_more=reply.capped or self._caps_silently)
        middle = inside[len(inside) // 2]
        for span in ((first, middle - 1), (middle + 1, last), (middle, middle)):
            part = self._between(keys, keyword, *span)
            merged.matches |= part.matches
            merged.may_be_more |= part.may_be_more
        if len(merged.matches) > len(reply.matches):
            self._caps_silently |= not reply.capped
        elif reply.capped:
            merged.may_be_more = True  # what the PACS held back has no date or time to be found by
        return merged

    def contents(self, study: Match, take_whole: Callable[[Place], Iterable[str]] | None = None) -> Contents:
        """The series of a study's only image is first offered to `take_whole`. If it gives UIDs, none is asked for."""
        uid, contents = study["StudyInstanceUID"], Contents()
        modalities = set(study["ModalitiesInStudy"].upper().replace(",", "\\").split("\\")) - {""}
        # Some archives give one modality for a study of several, so only a study of one series is judged by it.
        if (
            modalities
            and modalities.isdisjoint(self._modalities)
            and count_in(study, "NumberOfStudyRelatedSeries") == 1
        ):
            return Contents(passed_over={uid: OTHER_MODALITY})
        all_series, is_whole = self._series(study)
        if not is_whole:
            return Contents(unlisted=[(uid,)])
        for series in all_series:
            place = (uid, series["SeriesInstanceUID"])
            if is_note(series):
                contents.notes.append(place)
            if why := self._why_passed_over(series):
                contents.passed_over[place[1]] = why
                continue
            announced = count_in(series, "NumberOfSeriesRelatedInstances")
            if take_whole and announced == len(all_series) == 1 and (taken := sorted(take_whole(place))):
                return Contents([(*place, each) for each in taken])
            reply = self._children("IMAGE", study, {"SeriesInstanceUID": place[1]})
            if not reply.matches or not self._is_whole("IMAGE", reply, announced):
                contents.unlisted.append(place)
                continue
            for instance in reply.matches:
                if is_note(instance):
                    contents.notes.append((*place, instance["SOPInstanceUID"]))
                elif why := self._why_passed_over(series | instance):
                    contents.passed_over[instance["SOPInstanceUID"]] = why
                else:
                    contents.films.append((*place, instance["SOPInstanceUID"]))
        return contents

    def _series(self, study: Match) -> tuple[list[Match], bool]:
        """And whether every series of radiographs is among them."""
        reply = self._children("SERIES", study, {})
        if not reply.matches and reply.capped:
            return [], False
        if not reply.matches:
            raise NotServed("the PACS lists the study, but no series in it")
        if self._is_whole("SERIES", reply, count_in(study, "NumberOfStudyRelatedSeries")):
            return reply.matches, True
        narrower = [self._children("SERIES", study, {"Modality": modality}) for modality in (*self._modalities, "KO")]
        found = {match["SeriesInstanceUID"]: match for each in (reply, *narrower) for match in each.matches}
        return list(found.values()), all(self._is_whole("SERIES", each) for each in narrower)

    def _children(self, level: Level, study: Match, keys: dict[str, str]) -> FindReply:
        """A PACS that will not list them holds them all back, and what holds them is then retrieved whole."""
        keys = {"StudyInstanceUID": study["StudyInstanceUID"]} | keys
        images = count_in(study, "NumberOfStudyRelatedInstances")
        try:
            reply = FindReply([], capped=True) if level in self._refused else self._find(level, keys, images)
        except (Declined, Unavailable) as fault:
            # Some refuse by cutting the connection.
            if isinstance(fault, Unavailable) and (self._longest[level] or not self.answers()):
                raise
            if not self._longest[level]:
                self._refused.add(level)
            return FindReply([], capped=True)
        for keyword in keys.keys() & UNIQUE_KEYS.values():
            if any(match[keyword] not in ("", keys[keyword]) for match in reply.matches):
                raise NotServed("the PACS answered with parts of another study")
        return reply

    def _why_passed_over(self, match: Match) -> str:
        """By the rules for a file's header, as far as a reply gives its tags."""
        if match["Modality"] and match["Modality"].upper() not in self._modalities:
            return OTHER_MODALITY
        header = Dataset()
        header.file_meta = FileMetaDataset()
        header.Rows = 1
        for key in ("BodyPartExamined", "ViewPosition", "SOPClassUID"):
            setattr(header, key, match.get(key, ""))
        return tags.why_skipped(header)


def _range(keyword: str, first: int, last: int) -> str:
    """PS3.4 C.2.2.2.5"""
    if keyword == "StudyTime":
        return "-".join(f"{end // 3600:02}{end // 60 % 60:02}{end % 60:02}" for end in (first, last)) + ".999999"
    return "-".join(date.fromordinal(end).isoformat().replace("-", "") for end in sorted({first, last}))


def _point(keyword: str, text: str) -> int | None:
    """A date's ordinal, or a time's second of the day."""
    if keyword == "StudyDate":
        return day.toordinal() if (day := read_date(text)) else None
    digits = text.replace(":", "").partition(".")[0]
    if not digits.isdecimal() or len(digits) not in (2, 4, 6):
        return None
    digits = digits.ljust(6, "0")
    return int(digits[:2]) * 3600 + int(digits[2:4]) * 60 + int(digits[4:])
