"""All that a hospital keeps about its patients, and the one way in which it is erased."""

import logging
import re
import shutil
import sqlite3
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from cxrfed.client.images.cache import FilmCache, Owner, is_current_cache
from cxrfed.client.patients.blocks import Memory, remembered
from cxrfed.client.patients.history import History, name_key
from cxrfed.client.patients.kept_scores import KeptScores
from cxrfed.client.patients.opt_out import OptOutList
from cxrfed.client.patients.opted_out import OptedOut, OptOuts, find_opted_out, listed_key
from cxrfed.client.patients.pulled import PulledFilms
from cxrfed.client.patients.register import KnownFolder, identify, known_folders, register
from cxrfed.client.patients.spool import Spool
from cxrfed.client.state import StateFolder
from cxrfed.common.config.settings import Preprocessing

log = logging.getLogger(__name__)

_CACHE_FILE = re.compile(r"[0-9a-f]{32}\.(films(-journal)?|png)")


class PatientStore:
    """A state folder is one hospital's, but each site of a simulation is a hospital of its own in it.

    What is kept of a single site's folder is that of `site`.
    """

    def __init__(self, state: StateFolder, site: Path | None, *, simulated: bool = False) -> None:
        self._state, self._simulated = state, simulated
        self.folder_id = identify(state, site, simulated=simulated) if site else ""
        with register(state) as database:
            (own_id,) = database.execute("SELECT id FROM hospital").fetchone()
        self.hospital_id: str = self.folder_id if simulated else own_id
        self.history = History(state, self.folder_id, simulated=simulated)
        self.pulled = PulledFilms(state, self.folder_id)
        self.spool = Spool(state, self.folder_id)
        self.scores = KeptScores(state, self.folder_id)
        self.erased_films = 0  # of those pulled for this site

    def folders(self) -> list[KnownFolder]:
        """The hospital's."""
        known = known_folders(self._state)
        return [each for each in known if (each.id == self.folder_id if self._simulated else not each.simulated)]

    def blocks(self, dataset: str | None) -> AbstractContextManager[Memory]:
        return remembered(self._state, f"{self.folder_id} {dataset}" if dataset else self.folder_id)

    @property
    def cache_file(self) -> Path:
        return self._state.subfolder("cache") / f"{self.folder_id}.films"

    def cache(self, preprocessing: Preprocessing | None) -> FilmCache:
        return FilmCache(self.cache_file, preprocessing)

    @property
    def contact_sheet(self) -> Path:
        return self.cache_file.with_suffix(".png")

    def report_file(self, name: str) -> Path:
        return self._state.subfolder("reports") / f"{name}-{self.folder_id[:8]}.html"

    def had_opt_outs(self, folder_id: str) -> bool:
        with register(self._state) as database:
            return database.execute("SELECT had_opt_outs FROM folders WHERE id = ?", (folder_id,)).fetchone() == (1,)

    def remember(self, lists: dict[str, OptOutList]) -> OptOuts:
        """Takes the lists that can be read, by folder. That of a folder which is gone holds as it was last read."""
        keys: set[int] = set()
        folders = self.folders()
        with register(self._state) as database:
            for folder in folders:
                stored = _keys(database, "listed", folder.id)
                now = set(map(listed_key, lists[folder.id].ids)) if folder.id in lists else stored
                if now != stored:
                    _replace_keys(database, "listed", folder.id, now)
                    database.execute("UPDATE folders SET had_opt_outs = 1 WHERE id = ?", (folder.id,))
                keys |= now
            pairs = database.execute("SELECT key, listed FROM aliases WHERE hospital = ?", (self.hospital_id,))
            aliases = frozenset(key for key, listed in pairs if listed in keys)
        return OptOuts([each for each in lists.values() if each], frozenset(keys), aliases)

    def lost_lists(self, readable: Collection[str]) -> dict[str, int]:
        """By the last path of each other folder that is gone: how many ids its list still keeps out."""
        gone = [each for each in self.folders() if each.id not in readable]
        with register(self._state) as database:
            return {str(each.path): len(keys) for each in gone if (keys := _keys(database, "listed", each.id))}

    def withheld(self) -> set[int]:
        """The keys of the file names that were last found to be of patients who opted out."""
        with register(self._state) as database:
            return _keys(database, "withheld", self.folder_id)

    def note_withheld(self, names: Iterable[str]) -> None:
        with register(self._state) as database:
            _replace_keys(database, "withheld", self.folder_id, set(map(name_key, names)))

    def has_forgotten(self, opt_outs: OptOuts) -> bool:
        with register(self._state) as database:
            done = database.execute("SELECT lists FROM forgotten WHERE hospital = ?", (self.hospital_id,)).fetchone()
        return done == (opt_outs.digest,) or not (done or opt_outs)

    def forget(self, opt_outs: OptOuts, found: OptedOut[str] | None = None) -> None:
        """Erase all that is kept of these patients, for every folder of the hospital. After a kill it starts again.

        `found` is what this site's folder was just found to hold of them.
        """
        with register(self._state) as database:
            database.execute("INSERT OR REPLACE INTO forgotten VALUES (?, x'')", (self.hospital_id,))
        if opt_outs:
            self._erase(opt_outs, found or OptedOut())
        with register(self._state) as database:
            database.execute("INSERT OR REPLACE INTO forgotten VALUES (?, ?)", (self.hospital_id, opt_outs.digest))

    def _own(self, paths: Iterable[Path]) -> dict[str, Path]:
        """By folder. What no known folder accounts for may be this hospital's too."""
        others = {each.id for each in known_folders(self._state) if each.simulated}
        return {
            path.stem: path
            for path in paths
            if (path.stem == self.folder_id if self._simulated else path.stem not in others)
        }

    def _caches(self) -> dict[str, FilmCache]:
        """One that cannot be searched, being damaged or of another release, is removed whole."""
        files = self._own(filter(_is_cache_file, (self._state.folder / "cache").glob("*.films")))
        for file in (file for file in files.values() if not is_current_cache(file)):
            file.with_name(f"{file.name}-journal").unlink(missing_ok=True)
            file.unlink(missing_ok=True)
        return {folder: FilmCache(file, None) for folder, file in files.items() if file.exists()}

    def _erase(self, opt_outs: OptOuts, found: OptedOut[str]) -> None:
        caches = self._caches()
        pulled = {
            folder: PulledFilms(self._state, folder) for folder in self._own(self._state.folder.glob("pulled/*/"))
        }
        owners: dict[tuple[str, str], Owner] = {}
        for folder in {*caches, *pulled}:
            own = caches[folder].owners() if folder in caches else {}
            own |= pulled[folder].owners(besides=own) if folder in pulled else {}
            owners |= {(folder, name): owner for name, owner in own.items()}
        theirs = find_opted_out(opt_outs, owners, ((self.folder_id, name) for name in found.files))
        names = {
            folder: {name for each, name in theirs.files if each == folder}
            for folder in {*caches, *pulled, self.folder_id}
        }
        pictures = {each for folder, cache in caches.items() for each in cache.digests(names[folder])}
        for folder, cache in caches.items():
            names[folder] |= cache.names_of(pictures)
        # First, since what follows erases the evidence for it.
        with register(self._state) as database:
            aliases = ((self.hospital_id, *pair) for pair in theirs.aliases | found.aliases)
            database.executemany("INSERT OR IGNORE INTO aliases VALUES (?, ?, ?)", aliases)
            withheld = ((folder, name_key(name)) for folder, own in names.items() for name in own)
            database.executemany("INSERT OR IGNORE INTO withheld VALUES (?, ?)", withheld)

        ids = theirs.ids | found.ids

        def is_theirs(patient_id: str) -> bool:
            return patient_id in ids or patient_id in opt_outs

        self._erase_pages()
        studies = {owners[file].study for file in theirs.files & owners.keys()}
        for folder in self._own(self._state.folder.glob("listen/*/")):
            Spool(self._state, folder).forget(is_theirs, studies)
        self.scores.forget(is_theirs, names, pictures, everywhere=not self._simulated)
        for folder, films in pulled.items():
            erased = films.forget(ids | opt_outs.ids, names[folder], is_theirs)
            self.erased_films += erased if folder == self.folder_id else 0
        for folder, cache in caches.items():
            cache.forget(names[folder])

    def _erase_pages(self) -> None:
        """All in `reports/`, and every contact sheet. They show films, and nothing records whose."""
        reports = list((self._state.folder / "reports").glob("*"))
        for path in (*reports, *(self._state.folder / "cache").glob("*.png*")):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        if reports:
            log.info(f"Emptied {self._state.folder / 'reports'}, which may have shown patients who opted out.")

    def drop_pulled(self) -> int:
        """This site's pulled films and their cached copies. Returns how many films that was."""
        for file in (self.cache_file, self.contact_sheet):
            file.unlink(missing_ok=True)
        return self.pulled.drop()


def drop_caches(state: StateFolder) -> int:
    """Of every site. Returns how many bytes that was."""
    files = list(filter(_is_cache_file, (state.folder / "cache").glob("*")))
    size = sum(file.stat().st_size for file in files)
    for file in files:
        file.unlink()
    return size


def _is_cache_file(file: Path) -> bool:
    return _CACHE_FILE.fullmatch(file.name) is not None


def _keys(database: sqlite3.Connection, table: str, folder_id: str) -> set[int]:
    return {key for (key,) in database.execute(f"SELECT key FROM {table} WHERE site = ?", (folder_id,))}


def _replace_keys(database: sqlite3.Connection, table: str, folder_id: str, keys: set[int]) -> None:
    database.execute(f"DELETE FROM {table} WHERE site = ?", (folder_id,))
    database.executemany(f"INSERT INTO {table} VALUES (?, ?)", ((folder_id, key) for key in keys))
