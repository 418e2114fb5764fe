"""What reading a file can give: a film, or the reason there is none."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

FILM_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".dcm", ".dicom", ".dic", ".ima")
MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 512_000_000
TOO_LARGE_FILE = f"is over the limit of {MAX_FILE_BYTES:,} bytes, once unpacked. Export it smaller."
STRAY, RAW = "not a picture", "raw image (FOR PROCESSING)"
PAINTED = "looks painted over in colour"  # also the key, in a grey picture's `info`, that says so
CAPTURE = 2  # the generation from which an image is another program's capture
LATERAL, OTHER_MODALITY, OPTED_OUT = "lateral view", "another modality", "opted out"

_FRONTAL = {"PA", "AP", "FRONTAL", "ANTEROPOSTERIOR", "POSTEROANTERIOR"}
_SIDE = {
    *("L", "LL", "RL", "LAT", "LATERAL", "LATERALE", "LATERAAL", "LATERO", "SEITLICH", "PROFIL", "PERFIL", "XTABLE"),
    *("LLD", "RLD", "LLO", "RLO", "OBLIQUE", "LAO", "RAO", "LPO", "RPO", "SWIMMERS"),
}
_SLICES = {"AXIAL", "CORONAL", "SAGITTAL", "TRANSVERSE", "TRANSAXIAL", "CT"}
# Sheets name radiographs in any words and language, so only the known names of other modalities rule a film out.
_OTHER_MODALITIES = {
    *("CT", "HRCT", "CTA", "CTPA", "TC", "TAC", "TDM", "TOMOGRAPHY", "MR", "MRI", "MRT", "IRM", "US", "ULTRASOUND"),
    *("PT", "PET", "NM", "SPECT", "MG", "MAMMOGRAPHY", "XA", "ANGIOGRAPHY", "RF", "FLUOROSCOPY", "SEG", "SR"),
}


class Skipped(Exception):
    """Not a frontal chest film. That is no error."""


class Refused(Exception):
    """Should be a film, but cannot be used."""


@dataclass(frozen=True, slots=True)
class Header:
    """What a DICOM file says of itself. Other formats leave it empty."""

    patient: str = ""
    view: str = ""
    accession: str = ""
    instance_uid: str = ""
    series_uid: str = ""
    study_uid: str = ""
    sex: str = ""
    age: str = ""
    study_date: str = ""  # as written, which should be YYYYMMDD
    birth_date: str = ""
    generation: int = 0  # how far it is from the exposure; see `tags._generation`
    sources: str = ""  # the UIDs of the images that it was made from, with spaces between
    rejects: str = ""  # likewise, of those that it rejects, if it is a rejection note
    scanner: str = ""  # its maker, model, and serial number or station name


NO_HEADER = Header()


class Entry(NamedTuple):
    """What is known of one file."""

    id: int
    name: str
    skipped: str
    refused: str
    header: Header
    size: tuple[int, int]
    digest: bytes
    signature: bytes
    doubt: str = ""  # why the picture does not look like an upright frontal chest film


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Refused(f"has {width} × {height} pixels, over the limit of {MAX_PIXELS:,}. Export it smaller.")


@lru_cache(1024)
def words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W\d_]+", text.upper()))


def is_frontal_view(view: str) -> bool:
    named = words(view)
    return bool(named & _FRONTAL or (named & {"ANTERO", "POSTERO"} and not named & _SIDE))


def frontal_view(view: str) -> str:
    """PA or AP, however it is written; or nothing."""
    first = "".join(re.findall(r"[A-Z]", view.upper()))
    named = {
        *words(view),
        *(["PA"] if first.startswith("POSTEROANT") else ["AP"] if first.startswith("ANTEROPOST") else []),
    }
    return next((each for each in ("PA", "AP") if each in named or first == each), "")


def is_side_view(view: str) -> bool:
    return bool(words(view) & _SIDE) and not is_frontal_view(view)


def why_not_frontal(view: str, modality: str = "") -> str:
    """Why a sheet's view and modality rule out a frontal chest film. Empty if they do not."""
    # A lordotic film is an "AP axial" one.
    if words(modality) & _OTHER_MODALITIES or (words(view) & _SLICES and not is_frontal_view(view)):
        return OTHER_MODALITY
    return LATERAL if is_side_view(view) else ""
