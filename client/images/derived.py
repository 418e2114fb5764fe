"""Images of a study that are not its radiograph: those made from it, and those that a note rejects."""

from collections.abc import Sequence

from cxrfed.client.images.film import CAPTURE, NO_HEADER, RAW, Entry, Header

REJECTED = "rejected by a note in its study"
DERIVED = "capture or derived image beside the radiograph"


def skip_derived(files: Sequence[Entry]) -> list[Entry]:
    """Marks as skipped each file that the others rule out. A capture that is all its study has is the radiograph."""
    rejected = {uid for file in files for uid in file.header.rejects.split()}
    rejected_raw = rejected.intersection(file.header.instance_uid for file in files if file.skipped == RAW)
    standing = [file for file in files if file.header.instance_uid not in rejected]
    # A film is always made from a raw image, and may have been made to mend one that is damaged or inverted.
    shown = [file for file in standing if file.header.instance_uid and file.skipped != RAW]
    present = {file.header.instance_uid for file in shown}
    sound = {file.header.instance_uid for file in shown if not file.refused and not file.doubt}
    first: dict[tuple[str, str], int] = {}
    for file in standing:
        header, study = file.header, (file.header.patient, file.header.study_uid)
        if header.study_uid and not (file.skipped or file.refused or file.doubt):
            first[study] = min(header.generation, first.get(study, header.generation))

    def why(header: Header) -> str:
        sources = set(header.sources.split()) - {header.instance_uid}
        # A radiograph that was made from a rejected one replaces it.
        if header.instance_uid in rejected or sources & (rejected if header.generation >= CAPTURE else rejected_raw):
            return REJECTED
        is_later = header.generation > first.get((header.patient, header.study_uid), header.generation)
        return DERIVED if is_later or sources & (present if header.generation >= CAPTURE else sound) else ""

    def is_judged(file: Entry) -> bool:
        return not file.skipped and file.header is not NO_HEADER

    return [
        file._replace(skipped=cause, refused="") if is_judged(file) and (cause := why(file.header)) else file
        for file in files
    ]
