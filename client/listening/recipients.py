"""Where results go: the viewer, by C-STORE or STOW-RS, and the command of `--notify`."""

import secrets
import subprocess
from io import BytesIO
from pathlib import Path
from typing import Protocol

import pydicom
from pydicom import uid
from pynetdicom import build_context
from pynetdicom.association import Association
from pynetdicom.status import STORAGE_SERVICE_CLASS_STATUS, code_to_category

from cxrfed.client.config.listen_settings import ResultsSettings
from cxrfed.client.pacs.archive import Declined, Unavailable, tls_context
from cxrfed.client.pacs.dimse import associate
from cxrfed.client.pacs.pacing import Pacer
from cxrfed.client.pacs.receiving import new_entity
from cxrfed.client.pacs.web_session import WebSession
from cxrfed.common.notify import run_command

_CLASSES = (uid.EnhancedSRStorage, uid.SecondaryCaptureImageStorage)
_SYNTAXES = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
_DUPLICATE = 0x0111  # it holds the result already: PS3.7 C.5.8
_FAILED, _REASON = "00081198", "00081197"  # PS3.18 annex I


class Destination(Protocol):
    name: str

    def send(self, content: bytes) -> None:
        """Raises Unavailable if it can take nothing now, and another NotServed if it will not take this."""

    def close(self) -> None:
        """Until the next result."""


def _check(status: int) -> None:
    if status == _DUPLICATE or code_to_category(status) in ("Success", "Warning"):
        return
    why = f"status {status:04X} ({STORAGE_SERVICE_CLASS_STATUS.get(status, ('', 'unknown'))[1].lower()})"
    raise Unavailable(f"it answers with {why}") if status >> 8 == 0xA7 else Declined(f"it refuses a result with {why}")


class DimseViewer:
    def __init__(self, site: Path, settings: ResultsSettings) -> None:
        self.name, self._settings, self._pacer = settings.name, settings, Pacer(settings)
        self._tls = tls_context(site, settings) if settings.tls else None
        self._entity = new_entity(str(settings.our_aet), settings.timeout)
        self._association: Association | None = None

    def send(self, content: bytes) -> None:
        dataset = pydicom.dcmread(BytesIO(content))
        self._pacer.wait_turn()
        if not (self._association and self._association.is_established):
            contexts = [build_context(kind, list(_SYNTAXES)) for kind in _CLASSES]
            self._association = associate(self._entity, self._settings, self._tls, contexts)
        if dataset.SOPClassUID not in {context.abstract_syntax for context in self._association.accepted_contexts}:
            raise Declined(f"it takes no {dataset.SOPClassUID.name}. Have its administrator allow that")
        try:
            status = self._association.send_c_store(dataset).get("Status")
        except RuntimeError:  # pynetdicom's word for an association that has just ended
            status = None
        if status is None:
            self._association.abort()
            self._association = None
            raise Unavailable("the connection was cut, or it did not answer in time")
        _check(status)

    def close(self) -> None:
        if self._association:
            self._association.release()
        self._association = None


class WebViewer:
    def __init__(self, site: Path, settings: ResultsSettings) -> None:
        self.name = settings.name
        self._session = WebSession(site, settings, Pacer(settings).wait_turn, "POST")
        self._session.accept = "application/dicom+json"

    def send(self, content: bytes) -> None:
        """PS3.18 10.5"""
        boundary = secrets.token_hex(16)
        kind = f'multipart/related; type="application/dicom"; boundary={boundary}'
        start, end = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n", f"\r\n--{boundary}--\r\n"
        with self._session.explained("its reply is not DICOM JSON. Check that `results.url` is a DICOMweb address"):
            body = b"".join((start.encode(), content, end.encode()))
            reply = self._session.request("POST", f"{self.name}/studies", data=body, content_type=kind)
            # A portal's login page also comes with 200, so a reply must be empty or in DICOM's own form.
            is_plain = not reply.content or "dicom+xml" in reply.headers.get("Content-Type", "")
            failed = [] if is_plain else reply.json().get(_FAILED, {}).get("Value", [])
            for each in failed:
                _check(int(each[_REASON]["Value"][0]))
        if reply.status_code == 409 and not failed:
            raise Declined("it refuses a result (HTTP 409)")

    def close(self) -> None:
        self._session.close()


class Worklist:
    """The command of `--notify`, for events that wait on disk until it has taken them."""

    name = "the command of --notify"

    def __init__(self, command: str) -> None:
        self._command = command

    def send(self, content: bytes) -> None:
        try:
            if status := run_command(self._command, content.decode()):
                raise Declined(f"it failed with status {status}")
        except subprocess.TimeoutExpired as error:
            raise Declined(f"it was stopped after {error.timeout:.0f} s") from None

    def close(self) -> None:
        pass
