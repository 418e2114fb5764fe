"""Which of a site's patients a model has not seen, so that `evaluate` and `adapt` count no others unasked."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cxrfed.client.labels.inventory import Film
from cxrfed.client.patients.history import film_keys, picture_key
from cxrfed.client.site.site import Site, Unfit
from cxrfed.common.errors import InputError
from cxrfed.common.fields import SPLITS
from cxrfed.common.models.folder import ModelRecord
from cxrfed.common.task.task import UNKNOWN

log = logging.getLogger(__name__)

_ADAPTED = "-adapted-"


@dataclass(frozen=True)
class _Exposure:
    seen: set[bytes]  # people known to have shaped the model; validation chooses its round and thresholds
    is_known: bool  # whether all others are known not to have
    trained_here: bool = False
    trained: frozenset[bytes] = frozenset()  # those of the seen who were more than validated on


def _recorded(site: Site, run: str) -> _Exposure:
    """By the state folder. A folder that was moved or copied is recognised by its pictures."""
    films = site.inventory.films
    pictures = set(map(picture_key, films))
    keys: set[int] = set()
    trained_keys: set[int] = set()
    known = inferred = trained_here = False
    for cohort in site.history.cohorts(run):
        same_films = cohort.is_here or not pictures.isdisjoint(cohort.splits)
        # A hospital's ids hold in all its exports, but the sites of a simulation each have their own.
        if same_films or not cohort.simulated:
            keys |= cohort.keys_in("train", "val")
            trained_keys |= cohort.keys_in("train")
        # A simulation records every one of its sites.
        known |= same_films or cohort.simulated
        inferred |= same_films and cohort.inferred
        trained_here |= cohort.is_here and cohort.trains
    seen = {film.person for film in films if not keys.isdisjoint(film_keys(film))}
    trained = frozenset(film.person for film in films if not trained_keys.isdisjoint(film_keys(film)))
    return _Exposure(seen, known and not inferred, trained_here, trained)


def _recorded_in_all(site: Site, runs: Sequence[str]) -> _Exposure:
    """Of a model that went through these runs and adaptations. The last one says whether the record is whole."""
    names = dict.fromkeys(name for run in runs for name in (run.partition(_ADAPTED)[0], run))
    each = [_recorded(site, name) for name in names]
    return _Exposure(
        {person for exposure in each for person in exposure.seen},
        not each or each[-1].is_known,
        any(exposure.trained_here for exposure in each),
        frozenset(person for exposure in each for person in exposure.trained),
    )


def _is_divided_as_on_card(site: Site, record: ModelRecord) -> bool:
    """Whether the site's training and test films number exactly those of a training site on the model's card."""
    if not record.provenance:
        return False
    names = site.task.labels
    training = Counter(names[label] for film in site.films("train") for label in film.labels if label != UNKNOWN)
    # A site leaves labels with few patients out of its test figures.
    test_sizes = {0}
    for count in Counter(film.labels for film in site.films("test")).values():
        test_sizes |= {size + count for size in test_sizes}
    tested = {row.name: row.films for row in record.provenance.results}
    for name, listed in record.provenance.training_films.items():
        counts = {label: count for label, count in listed.items() if count}
        # The card leaves out small groups too.
        unlisted = [count for label, count in training.items() if label not in counts]
        same = counts and counts.items() <= training.items() and max(unlisted, default=0) < min(counts.values())
        if same and tested.get(name, 0) in test_sizes:
            return True
    return False


def _exposure(site: Site, record: ModelRecord) -> _Exposure:
    earlier = [ancestor.run for ancestor in record.earlier]
    exposure = _recorded_in_all(site, [*earlier, record.run.partition(_ADAPTED)[0]])
    if not earlier and (record.synthetic or not record.run):
        exposure = _Exposure(exposure.seen, True, exposure.trained_here)
    elif not exposure.is_known and _is_divided_as_on_card(site, record):
        others = {film.person for film in site.inventory.films if film.split != "test"}
        exposure = _Exposure(exposure.seen | others, True, True)
    return exposure


def _cannot_tell(site: Site, record: ModelRecord, remedy: str) -> InputError:
    sites = ", ".join(record.provenance.training_films) if record.provenance else ""
    state = site.hospital.state.folder
    return InputError(
        f"{site.folder}: cannot tell which of its patients the model has seen, since {state} has no full "
        f"record of the run {record.run}. If this site took part{f' (the card names {sites})' if sites else ''}, give "
        f"the --state that it used. {remedy}"
    )


def _without(films: list[Film], seen: set[bytes]) -> list[Film]:
    return [film for film in films if film.person not in seen]


def unfit_for(site: Site, earlier_runs: Sequence[str]) -> tuple[Unfit, bool]:
    """For a job that starts from, or tests, the model of these runs. Also says whether the site trained it."""
    exposure = _recorded_in_all(site, earlier_runs)
    return {"val": exposure.trained, "test": exposure.seen}, exposure.trained_here


def films_to_score(site: Site, record: ModelRecord, split: str) -> tuple[str, list[Film]]:
    """The split's name and its films. Only `all`, `train` and `val` may hold patients that the model has seen."""
    if split not in ("auto", "all", *SPLITS):
        raise InputError(f"--split {split}: unknown. Choose auto, all, train, val or test.")
    exposure = _exposure(site, record)
    # A test split that the site's own labels name is its word that these patients were held back.
    is_known, seen = exposure.is_known or site.names_test_split, exposure.seen
    if record.adaptation:
        adapted = _recorded(site, record.run)
        is_known, seen = is_known and adapted.is_known, seen | adapted.seen
    asked = split
    if split == "auto":
        if not is_known:
            remedy = "Add --split all if they are all new to the model, or --split test if only the test split is."
            raise _cannot_tell(site, record, remedy)
        split = "test" if site.names_test_split or exposure.trained_here else "all"
    offered = site.films(None if split == "all" else split)
    if not offered:
        raise InputError(f"{site.folder}: has no films in its {split} split. Choose another --split.")
    unseen = _without(offered, seen)
    count = len(offered) - len(unseen)
    if asked not in ("auto", "test"):
        if count:
            log.warning(f"The model has seen the patients of {count} of these films, so the figures look too good.")
        return split, offered
    if not unseen:
        how = "trained or adapted" if record.adaptation else "trained"
        raise InputError(f"{site.folder}: the model was {how} on all its patients. Add others, or give --split all.")
    if count:
        log.info(f"Left out {count} films of patients that the model has seen. --split all would count them.")
    return split, unseen


def films_to_adapt(site: Site, record: ModelRecord, *, include_trained: bool) -> list[Film]:
    """A test split is left for `evaluate`, unless there is nothing else."""
    exposure = _exposure(site, record)
    films = site.films()
    only_test = site.names_test_split and all(film.split == "test" for film in films)
    if not include_trained:
        if not exposure.is_known and not only_test:
            raise _cannot_tell(site, record, "If they are all new to the model, add --include-trained.")
        unseen = _without(films, exposure.seen)
        if not unseen:
            raise InputError(f"{site.folder}: the model has seen all its patients. Add others, or --include-trained.")
        if count := len(films) - len(unseen):
            log.info(f"Left out {count} films of patients that the model has seen. --include-trained would use them.")
        films = unseen
    if site.names_test_split or exposure.trained_here:
        return [film for film in films if film.split != "test"] or films
    return films
