"""Runs of cxrfed 0.2.1 and before, which noted that a site trained but not on whom. Their splits are made again."""

import hashlib
import os
from collections import defaultdict

from cxrfed.client.database import read_only
from cxrfed.client.hospital import Hospital
from cxrfed.client.labels.inventory import Film, person_with_id
from cxrfed.client.labels.vocabulary import Vocabulary
from cxrfed.client.patients.history import cohort_splits, patient_key
from cxrfed.client.patients.splits import drawn_split
from cxrfed.common.storage import read_record

# All that those releases took for "no id".
_NO_PATIENT = {"", "na", "n/a", "nan", "none", "null", "unknown", "anonymous", "anonymized", "anonymised", "-", "?"}
_TRAINED, _TESTED, _ADAPTED = "trained", "metrics.json", "adapted.json"


class OlderRuns:
    def __init__(self, hospital: Hospital) -> None:
        """Make this before opening the cache, which replaces an older one and the pictures' hashes in it."""
        self._history = history = hospital.store.history
        every = hospital.run_folder("*")
        folders = {each.name.rpartition("-")[0]: each for each in every.parent.glob(every.name)}
        self._folders = {
            run: folders[run]
            for run in (folders.keys() - history.runs() if folders else ())
            if any((folders[run] / name).exists() for name in (_TRAINED, _TESTED, _ADAPTED))
        }
        self.pending = bool(self._folders)
        # A film without a patient id drew its split from its pixels, as that release decoded them.
        cached = read_only(hospital.store.cache_file, 1, "SELECT path, digest FROM files") if self._folders else []
        self._digests = {os.fsdecode(path): digest for path, digest in cached}

    def _person(self, film: Film) -> bytes:
        ids = (text.casefold() for text in (film.row.patient_id, film.entry.header.patient))
        if patient := next((text for text in ids if text not in _NO_PATIENT), ""):
            return person_with_id(patient)
        return b"film " + self._digests.get(film.entry.name, film.entry.digest)

    def record(self, films: list[Film], opted_out: frozenset[str], vocabulary: Vocabulary) -> None:
        """Enter the runs into the history, once. Patients who have opted out since may have been in any split."""
        if not films:
            return
        people = defaultdict(list)
        for film in films:
            people[self._person(film)].append(film)

        def given(film: Film) -> str:
            # Of folders, only the top one named a split.
            named = film.row.split and (film.row.where or film.entry.name.startswith(f"{film.row.split}/"))
            return film.split if named and vocabulary.split(film.row.split) == film.split else ""

        has_validation = any(given(film) == "val" for film in films)
        divided = []
        for person, group in people.items():
            named = next(filter(None, map(given, group)), "")
            split = drawn_split(person, named, may_validate=group[0].row.may_validate and not has_validation)
            divided += [(film, split) for film in group]
        inferred = not all(map(given, films))
        splits = cohort_splits(divided) | dict.fromkeys(map(patient_key, opted_out), 0)
        self._history.offer("trained", splits, trains=True)
        self._history.offer("tested", dict.fromkeys(splits, 2), trains=False)
        for run, folder in self._folders.items():
            if (folder / _ADAPTED).exists():
                listed = set(read_record(folder / _ADAPTED, dict, "Restore it, or remove it.")["patients"])
                found = [group for person, group in people.items() if hashlib.sha256(person).hexdigest()[:16] in listed]
                adapted = [film for group in found for film in group]
                self._history.note_adaptation(run, adapted, inferred=len(found) < len(listed))
            elif (folder / _TRAINED).exists():
                self._history.note_run(run, "trained", inferred=inferred)
            else:
                self._history.note_run(run, "tested")
