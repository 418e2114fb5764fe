"""The `pacs:` key of site.yaml."""

from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field

from cxrfed.common.fields import Checked

CREDENTIALS_VARIABLE = "CXRFED_PACS_CREDENTIALS"

Port = Annotated[int, Field(ge=1, le=65535)]
Digits = Annotated[int, Field(ge=1, le=64)]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)]

_WEB_KEYS = ("credentials", "allow_plain_http")
_MOVE_KEYS = ("move_from", "move_aet")
_DIMSE_KEYS = ("host", "port", "aet", "our_aet", "tls", "move_port", *_MOVE_KEYS)


@dataclass(frozen=True)
class PacsSettings(Checked):
    """docs/pacs.md explains each key."""

    url: str | None = None
    credentials: str | None = None
    allow_plain_http: bool = False

    host: str | None = None
    port: Port | None = None
    aet: str | None = None
    our_aet: str | None = None
    tls: bool = False
    move_port: Port | None = None
    move_from: Names = ()
    move_aet: str | None = None

    ca: str | None = None
    certificate: str | None = None
    key: str | None = None

    rate: Annotated[float, Field(ge=0.01, le=10_000)] = 5
    timeout: Annotated[float, Field(ge=0.1, le=3600)] = 120
    retries: Annotated[int, Field(ge=0, le=100)] = 6

    modalities: Annotated[Names, Field(min_length=1, max_length=16)] = ("CR", "DX", "DR", "RG")
    issuer: str | None = None
    id_digits: Digits | None = None
    accession_digits: Digits | None = None

    def __post_init__(self) -> None:
        if self.url:
            self._refuse(_DIMSE_KEYS, "is for DIMSE, and `url` for DICOMweb; keep one of them")
            _check_url(self.url)
        else:
            self._check_dimse()
        if not self.encrypted:
            self._refuse(("ca", "certificate", "key"), "needs an https:// `url`, or `tls: true`")
        if not self.certificate:
            self._refuse(("key",), "needs `certificate`")
        if not all(name.isascii() and name.isalnum() and name.isupper() for name in self.modalities):
            raise ValueError("modalities: give DICOM's codes, such as [CR, DX]")

    def _check_dimse(self) -> None:
        if missing := [name for name in _DIMSE_KEYS[:4] if not getattr(self, name)]:
            raise ValueError(f"give `url` for DICOMweb, or host, port, aet and our_aet ({', '.join(missing)} missing)")
        self._refuse(_WEB_KEYS, "is for DICOMweb only; remove it")
        if not self.move_port:
            self._refuse(_MOVE_KEYS, "needs `move_port`")
        if self.tls and self.move_port and not self.certificate:
            raise ValueError("C-MOVE with `tls: true` needs `certificate`, which this machine shows to the PACS")
        for name in ("aet", "our_aet", "move_aet"):
            title = getattr(self, name)
            if title and not is_ae_title(title):
                raise ValueError(f"{name}: an AE title has 1 to 16 ASCII characters, and no backslash")

    def _refuse(self, names: tuple[str, ...], why: str) -> None:
        for name in names:
            if getattr(self, name):
                raise ValueError(f"`{name}` {why}")

    @property
    def encrypted(self) -> bool:
        return self.url.startswith("https://") if self.url else self.tls

    @property
    def name(self) -> str:
        """How messages call the PACS."""
        return self.url.rstrip("/") if self.url else f"{self.aet} at {self.host}:{self.port}"


def is_ae_title(title: str) -> bool:
    return bool(title.strip()) and len(title) <= 16 and title.isascii() and title.isprintable() and "\\" not in title


def _check_url(url: str) -> None:
    """No message quotes the URL, which may hold a password."""
    if "@" in url:
        raise ValueError("url: must not hold a user or password; put them in a file named by `credentials`")
    try:
        parts = urlsplit(url)
        is_sound = bool(parts.hostname) and parts.port != 0 and url.isprintable() and not set(url) & set(" ?#{}\\")
    except ValueError:
        is_sound = False
    if not is_sound or not url.startswith(("https://", "http://")):
        raise ValueError("url: give the DICOMweb root, such as https://pacs.example.org/dicom-web")
