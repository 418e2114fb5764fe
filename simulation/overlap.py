"""Pictures that two simulated sites both hold, which would make a trained film pass for an unseen one."""

from collections import defaultdict
from collections.abc import Sequence

from cxrfed.client.images import dedup
from cxrfed.client.site.site import Site
from cxrfed.common.errors import InputError


def require_distinct_pictures(sites: Sequence[Site]) -> None:
    if len(sites) < 2:
        return
    films = [(number, film.entry) for number, site in enumerate(sites) for film in site.inventory.films]
    first_with: dict[bytes, int] = {}
    pairs = {(first_with.setdefault(entry.digest, index), index) for index, (_, entry) in enumerate(films)}

    def thumbnail(index: int) -> bytes:
        number, entry = films[index]
        return sites[number].cache.thumbnail(entry.id)

    pairs.update(dedup.near_copies([entry.signature for _, entry in films], thumbnail))
    shared: dict[tuple[int, int], dict[str, str]] = defaultdict(dict)
    for first, second in sorted(map(sorted, pairs)):
        (one, original), (other, copy) = films[first], films[second]
        if one != other:
            shared[one, other][copy.name] = original.name
    lines = []
    for (one, other), names in shared.items():
        copy_name, original_name = next(iter(names.items()))
        lines.append(
            f"{sites[other].folder}: shares {len(names):,} pictures with {sites[one].folder}, such as {copy_name} and "
            f"{original_name}, so a film that was trained on could count as unseen. Keep each picture at one site; "
            "`exclude:` in site.yaml leaves files out."
        )
    if lines:
        raise InputError(*lines)
