"""`monitor`'s alarms about which films come: a new scanner, films that cannot be scored, and none at all."""

import datetime
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.stats import betabinom

from cxrfed.client.images.film import PAINTED, RAW, STRAY
from cxrfed.client.images.frontal import DOUBTS
from cxrfed.client.inference.shift import FALSE_ALARMS_A_RUN, FEWEST
from cxrfed.client.inference.trial import KeptFilms, spelt_day
from cxrfed.client.inference.unlabelled import UNREADABLE
from cxrfed.client.patients.kept_scores import Alarm, KeptScore

NEW_SCANNER, LEFT_OUT, NO_FILMS = "new scanner", "films left out", "no films"
# Any other cause, such as a lateral view, is an X-ray room's daily work.
_FAULTS = (UNREADABLE, RAW, PAINTED, DOUBTS["inverted"], DOUBTS["turned"])
_USUAL_FAULTS = 1, 19  # patients with and without one, assumed before any has been seen
_PERIODS_BACK = 8
_QUIET_DAYS = 6  # so that one weekly run without a film shows
_FEWEST_DAYS = 10  # with films, from which a scanner's longest pause says something


class Arrivals:
    def __init__(self, rows: list[KeptScore], batch: int, accepted: Sequence[Alarm]) -> None:
        """`rows` has each picture once, whichever model scored it, and the files that were left out."""
        self._films = KeptFilms([row for row in rows if not row.spare and row.left_out != STRAY])
        self._causes, self._accepted = self._films.column("left_out", str), accepted
        self._scored, self._new = self._causes == "", self._films.batches == batch

    def alarms(self) -> Iterator[Alarm]:
        if quiet := self._nothing_came():
            yield quiet
        for scanner, own in self._films.by_scanner().items():
            found = self._new_scanner(scanner, own), self._left_out(scanner, own), self._fell_silent(scanner, own)
            yield from filter(None, found)

    def _accepted_of(self, cause: str, scanner: str) -> list[Alarm]:
        return [each for each in self._accepted if (each.cause, each.scanner) == (cause, scanner)]

    def _new_scanner(self, scanner: str, own: np.ndarray) -> Alarm | None:
        earlier, own = self._scored & ~self._new, own & self._scored
        if not (own.any() and earlier.any()) or (own & earlier).any():
            return None
        since = self._films.first_day(own)
        text = f"A scanner is new: {scanner}. Its films start on {spelt_day(since)}. Label some, and test the model."
        return Alarm(NEW_SCANNER, scanner, "", since, text)

    def _chance_of_loss(self, earlier: np.ndarray, recent: np.ndarray) -> float:
        """Of so many patients with a fault, or of none with a scored film, at the scanner's earlier rate."""

        def patients(which: np.ndarray) -> int:
            return len(np.unique(self._films.patients[which]))

        def chance(lost: np.ndarray, usual: tuple[int, int]) -> float:
            with_it, without = usual[0] + patients(earlier & lost), usual[1] + patients(earlier & self._scored)
            count, spared = patients(recent & lost), patients(recent & self._scored)
            # In a large number of films, a slight rise would be significant too.
            if spared and count * without < 2 * with_it * spared:
                return 1.0
            return float(betabinom.sf(count - 1, count + spared, with_it, without))

        by_faults = chance(np.isin(self._causes, _FAULTS), _USUAL_FAULTS)
        if (recent & self._scored).any() or not (earlier & self._scored).any():
            return by_faults
        return min(by_faults, chance(~self._scored, (1, 1)))

    def _left_out(self, scanner: str, own: np.ndarray) -> Alarm | None:
        films, periods = self._films, self._films.calendar.periods
        if not (own & self._new & ~self._scored).any():
            return None
        # What was accepted is neither raised again, nor taken for the scanner's usual rate.
        own = own & (films.batches > max((each.batch for each in self._accepted_of(LEFT_OUT, scanner)), default=-1))
        windows = [own & (periods >= first) for first in np.unique(periods[own])[::-1][:_PERIODS_BACK]]
        chances = [self._chance_of_loss(own & ~recent, recent) for recent in windows]
        if min(chances) < FALSE_ALARMS_A_RUN / 4:
            recent = windows[int(np.argmin(chances))]
        elif not (self._new & self._scored).any() and np.isin(self._causes[own & self._new], _FAULTS).any():
            recent = own & self._new
        else:
            return None
        lost = recent & ~self._scored
        since, causes = films.first_day(lost), Counter(self._causes[lost].tolist()).most_common()
        share = "none" if lost.sum() == recent.sum() else f"only {recent.sum() - lost.sum():,}"
        text = (
            f"Since {spelt_day(since)}, {share} of the {recent.sum():,} new files from {scanner} could be scored "
            f"({'; '.join(f'{cause}: {count:,}' for cause, count in causes)}). Ask whether its export changed."
        )
        return Alarm(LEFT_OUT, scanner, "", since, text)

    def _nothing_came(self) -> Alarm | None:
        """By the days of the runs, since old films may be new here."""
        last = max((row.seen for row in self._films.rows if not row.left_out), default="")
        start = max([last, *(each.accepted for each in self._accepted_of(NO_FILMS, ""))])
        if not last or (datetime.date.today() - datetime.date.fromisoformat(start)).days < _QUIET_DAYS:
            return None
        text = f"Since {spelt_day(last)}, no new film has come that could be scored. Check the export or the pull."
        return Alarm(NO_FILMS, "", "", last, text)

    def _fell_silent(self, scanner: str, own: np.ndarray) -> Alarm | None:
        """While the others went on, for three times its longest pause. Not if it had before the first run."""
        films, own = self._films, own & self._scored
        days = np.unique(films.days[own])
        if len(days) < _FEWEST_DAYS or len(np.unique(films.patients[own])) < FEWEST:
            return None
        overdue = days[-1] + max(np.timedelta64(7, "D"), 3 * np.diff(days).max())
        later = self._scored & (films.days >= overdue)
        is_known = any(each.since == str(days[-1]) for each in self._accepted_of(NO_FILMS, scanner))
        if is_known or not later.any() or films.batches[later].min() == films.batches.min():
            return None
        text = f"Since {spelt_day(str(days[-1]))}, no film from {scanner} has been scored. Ask whether it is in use."
        return Alarm(NO_FILMS, scanner, "", str(days[-1]), text)
