"""What a pull needs of a PACS, whichever protocol reaches it. Nothing here can store, change or delete."""

import re
import ssl
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, Self

from pydicom import Dataset, uid

from cxrfed.client.config.listen_settings import key_of
from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.config.site_file import named_path
from cxrfed.client.images.film import MAX_FILE_BYTES
from cxrfed.common.errors import InputError

Level = Literal["STUDY", "SERIES", "IMAGE"]
Match = dict[str, str]  # by keyword; several values are joined by backslashes
Keys = Mapping[str, str | Sequence[str]]  # a sequence is a list of UIDs
# Study, series and instance UID, or only the first of them to mean all that they hold.
Place = tuple[str, ...]

UNIQUE_KEYS: dict[Level, str] = {"STUDY": "StudyInstanceUID", "SERIES": "SeriesInstanceUID", "IMAGE": "SOPInstanceUID"}
RETURN_KEYS: dict[Level, tuple[str, ...]] = {
    "STUDY": (
        *("StudyInstanceUID", "PatientID", "IssuerOfPatientID", "AccessionNumber", "StudyDate", "StudyTime"),
        *("ModalitiesInStudy", "NumberOfStudyRelatedSeries", "NumberOfStudyRelatedInstances"),
    ),
    "SERIES": (
        *("StudyInstanceUID", "SeriesInstanceUID", "Modality", "BodyPartExamined"),
        "NumberOfSeriesRelatedInstances",
    ),
    "IMAGE": ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID", "ViewPosition"),
}
_DESCRIBING = ("ModalitiesInStudy", "Modality", "BodyPartExamined", "ViewPosition")
# Far more studies than a patient has. A longer reply means that the PACS ignored the question.
MAX_MATCHES = 10_000
TOO_MANY = f"the PACS gave over {MAX_MATCHES:,} matches for one question"
TOO_LARGE = f"the reply is over the limit of {MAX_FILE_BYTES:,} bytes"
LOSSLESS = (
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.RLELossless),
    *(uid.JPEGLosslessSV1, uid.JPEGLossless, uid.JPEGLSLossless, uid.JPEG2000Lossless),
    *(uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL),
)
LOSSY = (uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K, uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit)
# Wider than PS3.5 9.1, which real UIDs break, but safe in a URL and as a file name.
_UID = re.compile(r"[0-9][0-9A-Za-z.\-]{0,127}")


class NotServed(Exception):
    """The PACS will not answer this request. The text says why, and quotes nothing that the PACS sent."""


class Declined(NotServed):
    """It answered with an error, and may serve the same request in another form."""


class Faulted(Declined):
    """It failed on this request, and may not the next time."""


class Unavailable(NotServed):
    """It is busy, or cannot be reached."""

    def __init__(self, why: str, retry_after: float = 0) -> None:
        super().__init__(why)
        self.retry_after = retry_after


@dataclass(frozen=True)
class FindReply:
    matches: list[Match]
    capped: bool = False  # the PACS said that there is more. Many do not say.
    repeats: int = 0  # further rows about the same matches, which count towards a cap

    @classmethod
    def of(cls, level: Level, rows: list[Match], capped: bool) -> Self:
        """Some archives give a row for each part of a match. Such a row counts and describes only that part."""
        matches: dict[str, Match] = {}
        for row in rows:
            if (match := matches.setdefault(row[UNIQUE_KEYS[level]], row)) is not row:
                for keyword, value in row.items():
                    is_partial = keyword.startswith("NumberOf") or (keyword in _DESCRIBING and value != match[keyword])
                    match[keyword] = "" if is_partial else match[keyword] or value
        return cls(list(matches.values()), capped, len(rows) - len(matches))


class Archive(Protocol):
    """Each method raises NotServed for its own request, and Failure if no request can succeed."""

    def find(self, level: Level, keys: Keys, most_rows: int | None = None) -> FindReply:
        """A reply of `most_rows` is whole, so no further page is asked for."""

    def retrieve(self, place: Place, take: Callable[[Dataset], None]) -> None:
        """Calls `take` with each instance that arrives."""

    def close(self) -> None: ...


def is_uid(text: str) -> bool:
    return _UID.fullmatch(text) is not None


def tls_context(site: Path, settings: PacsSettings, *, listening: bool = False) -> ssl.SSLContext:
    """Trusts `ca` alone if it is given, and otherwise the machine's authorities."""
    key = key_of(settings)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if listening else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_mode = ssl.CERT_REQUIRED
    if settings.ca:
        path = named_path(site, settings.ca)
        try:
            context.load_verify_locations(path)
        except OSError as error:
            raise InputError(f"{path}: is not a readable PEM certificate. Correct `{key}.ca` in site.yaml.") from error
    else:
        context.load_default_certs(ssl.Purpose.CLIENT_AUTH if listening else ssl.Purpose.SERVER_AUTH)
    if settings.certificate:
        path = named_path(site, settings.certificate)
        try:
            context.load_cert_chain(path, named_path(site, settings.key) if settings.key else None, password="")
        except OSError as error:
            raise InputError(
                f"{path}: cannot be used. `{key}.certificate` and `{key}.key` in site.yaml must name a PEM "
                "certificate and its key, without a passphrase."
            ) from error
    return context
