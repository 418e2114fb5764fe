"""A PACS by DICOMweb: QIDO-RS (PS3.18 10.6) and WADO-RS (10.4)."""

import base64
import codecs
import errno
import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import requests
from dicomweb_client import DICOMwebClient
from pydicom import Dataset
from pydicom.tag import Tag
from requests.adapters import HTTPAdapter

from cxrfed.client.config.pacs_settings import CREDENTIALS_VARIABLE, PacsSettings
from cxrfed.client.config.site_file import named_path
from cxrfed.client.images.film import MAX_FILE_BYTES
from cxrfed.client.pacs.archive import (
    MAX_MATCHES,
    RETURN_KEYS,
    TOO_MANY,
    UNIQUE_KEYS,
    Faulted,
    Keys,
    Level,
    Match,
    NotServed,
    Place,
    Reply,
    Unavailable,
    tls_context,
)
from cxrfed.common.errors import Failure, InputError

_PAGE = 100
_BUSY = (408, 429, 502, 503, 504)
_MAX_CREDENTIAL_BYTES = 1 << 16
_PLAIN_MARKS = ",*?/:"  # RFC 3986 3.4 allows them in a query as they are
_AS_STORED = (("application/dicom", "*"),)
_TAGS = {keyword: f"{Tag(keyword):08X}" for keywords in RETURN_KEYS.values() for keyword in keywords}


def authorization(site: Path, settings: PacsSettings) -> str | None:
    """The header for `user:password` or a token. No message quotes either."""
    source, secret = CREDENTIALS_VARIABLE, os.fsencode(os.environ.get(CREDENTIALS_VARIABLE, ""))
    if settings.credentials:
        try:
            with named_path(site, settings.credentials).open("rb") as file:
                source, secret = file.name, file.read(_MAX_CREDENTIAL_BYTES + 1)
        except OSError as error:
            # The name is not shown: it may be the password itself.
            raise InputError(
                f"{site / 'site.yaml'}: the file that `pacs.credentials` names cannot be read ({error.strerror}). Name "
                "a file that holds user:password, or a token."
            ) from None
    elif not secret:
        return None
    secret = secret.removeprefix(codecs.BOM_UTF8).strip(b"\r\n")
    if 0 < len(secret) <= _MAX_CREDENTIAL_BYTES and min(secret) >= ord(" "):
        token = secret.removeprefix(b"Bearer ").strip()
        if b":" in secret and not secret.startswith(b"Bearer "):
            return f"Basic {base64.b64encode(secret).decode()}"
        if token and token.isascii() and b" " not in token:
            return f"Bearer {token.decode()}"
    raise InputError(f"{source}: must hold one line of UTF-8 text, which is user:password or a token.")


def _respelt(url: str) -> str:
    """dicomweb-client encodes a query as a form: a space as +, and the commas that PS3.18 8.3.4 puts in lists."""
    address, mark, query = url.partition("?")
    for character in _PLAIN_MARKS:
        query = query.replace(quote(character, safe=""), character)
    return address + mark + query.replace("+", "%20")


def _unencoded(value: str) -> str:
    """A key that needs no percent-encoding and still matches `value`, unless that would leave little of it."""
    kept = [character if quote(character, safe=_PLAIN_MARKS) == character else "" for character in value]
    if 2 * sum(map(str.isalnum, kept)) < len(value) - sum(map(str.isspace, value)):
        return value
    # An archive may count a letter beyond ASCII as several characters, or as none.
    return "".join(plain or ("?" if character.isascii() else "*") for plain, character in zip(kept, value))


class _Trusting(HTTPAdapter):
    """Verifies by the given context alone. requests would add certifi's authorities to it."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        super().__init__()

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs, ssl_context=self._context)

    def cert_verify(self, *args: Any, **kwargs: Any) -> None:
        pass


class _Session(requests.Session):
    """Sends GET alone, to the named server alone: no redirect, and no proxy or .netrc from the environment."""

    def __init__(self, site: Path, settings: PacsSettings, pace: Callable[[], None]) -> None:
        super().__init__()
        self._site, self._settings, self._pace = site, settings, pace
        self.trust_env = False
        self.says_more = False
        if settings.encrypted:
            self.mount("https://", _Trusting(tls_context(site, settings)))

    def get_redirect_target(self, resp: requests.Response) -> None:
        return None

    def request(self, method: Any, url: Any, *args: Any, **kwargs: Any) -> requests.Response:
        assert method == "GET"
        # dicomweb-client's Host header would lack the port.
        headers = {"Accept": kwargs["headers"]["Accept"]}
        # Read each time, since tokens are renewed while a long pull runs.
        if credentials := authorization(self._site, self._settings):
            headers["Authorization"] = credentials
        self._pace()
        url = _respelt(url)
        with super().request(method, url, headers=headers, stream=True, timeout=self._settings.timeout) as response:
            self._check(response)
            body = bytearray()
            for block in response.iter_content(1 << 20):
                body += block
                if len(body) > MAX_FILE_BYTES:
                    raise NotServed(f"the reply is over the limit of {MAX_FILE_BYTES:,} bytes")
        response._content = bytes(body)
        # PS3.18 8.3.4.4.1
        self.says_more = response.status_code == 206 or "additional results" in response.headers.get("Warning", "")
        return response

    def _check(self, response: requests.Response) -> None:
        status, name = response.status_code, self._settings.name
        if 300 <= status < 400:
            raise InputError(
                f"{name}: redirects elsewhere (HTTP {status}), which is never followed. Give the final address as "
                "`pacs.url` in site.yaml."
            )
        if status == 401:
            raise InputError(
                f"{name}: wants other credentials (HTTP 401). Put user:password or a token in a file named by "
                f"`pacs.credentials` in site.yaml, or in {CREDENTIALS_VARIABLE}."
            )
        if status in _BUSY:
            wait = response.headers.get("Retry-After", "")
            raise Unavailable(f"it is busy (HTTP {status})", float(wait) if wait.isdecimal() else 0)
        if status >= 400:
            raise (Faulted if status >= 500 else NotServed)(f"the PACS answered HTTP {status}")


class WebArchive:
    def __init__(self, site: Path, settings: PacsSettings, pace: Callable[[], None]) -> None:
        self._name = settings.name
        is_here = urlsplit(self._name).hostname in ("localhost", "127.0.0.1", "::1")
        if authorization(site, settings) and not (settings.encrypted or is_here or settings.allow_plain_http):
            raise InputError(
                f"{site / 'site.yaml'}: the PACS's credentials would cross the network unencrypted. Give an https:// "
                "`url`, or put `allow_plain_http: true` under `pacs:`."
            )
        self._session = _Session(site, settings, pace)
        self._client = DICOMwebClient(self._name, self._session, permissive_uid=True)
        self._client.set_http_retry_params(retry=False)
        self._longest_page: dict[Level, int] = {}

    def close(self) -> None:
        self._session.close()

    def find(self, level: Level, keys: Keys) -> Reply:
        reply = self._all_pages(level, keys)
        # Debian's Orthanc 1.10 does not decode percent signs, and so finds nothing for an id such as "12 34".
        plain = {keyword: _unencoded(value) if isinstance(value, str) else value for keyword, value in keys.items()}
        return reply if reply.matches or plain == keys else self._all_pages(level, plain)

    def _all_pages(self, level: Level, keys: Keys) -> Reply:
        """Pages on while the server says that there is more, or a page is as long as any that it has given."""
        found: dict[str, Match] = {}
        offset, promised = 0, False
        while True:
            page = self._page(level, keys, offset)
            before = len(found)
            found.update((match[UNIQUE_KEYS[level]], match) for match in page)
            if len(found) == before:
                return Reply(list(found.values()), capped=promised or before < offset or self._session.says_more)
            if len(found) > MAX_MATCHES:
                raise NotServed(TOO_MANY)
            offset, promised = offset + len(page), self._session.says_more
            if not promised and len(page) < self._longest_page.get(level, 0):
                # Pages that overlap have also left something out.
                return Reply(list(found.values()), capped=len(found) < offset)
            self._longest_page[level] = max(len(page), self._longest_page.get(level, 0))

    def _page(self, level: Level, keys: Keys, offset: int) -> list[Match]:
        filters = {keyword: value if isinstance(value, str) else ",".join(value) for keyword, value in keys.items()}
        fields = [_TAGS[keyword] for keyword in RETURN_KEYS[level]]
        # One comma-separated list, as PS3.18 8.3.4.3 has it.
        options: dict[str, Any] = {"limit": _PAGE, "offset": offset or None, "fields": [",".join(fields)]}
        with self._explained("the reply is not DICOM JSON"):
            if level == "STUDY":
                results = self._client.search_for_studies(search_filters=filters, **options)
            elif level == "SERIES":
                study = filters.pop("StudyInstanceUID", None)
                results = self._client.search_for_series(study, search_filters=filters, **options)
            else:
                study, series = filters.pop("StudyInstanceUID", None), filters.pop("SeriesInstanceUID", None)
                results = self._client.search_for_instances(study, series, search_filters=filters, **options)
            return [{keyword: _text(result, keyword) for keyword in RETURN_KEYS[level]} for result in results]

    def retrieve(self, place: Place, take: Callable[[Dataset], None]) -> None:
        client = self._client
        with self._explained("the reply is not DICOM, or is cut short"):
            if len(place) == 3:
                instances = [client.retrieve_instance(place[0], place[1], place[2], _AS_STORED)]
            elif len(place) == 2:
                instances = client.retrieve_series(place[0], place[1], _AS_STORED)
            else:
                instances = client.retrieve_study(place[0], _AS_STORED)
        if self._session.says_more and len(place) < 3:
            raise NotServed("the PACS sent only a part (HTTP 206)")
        for instance in instances:
            take(instance)

    @contextmanager
    def _explained(self, if_unreadable: str) -> Iterator[None]:
        """requests' own messages quote the URL, and with it a patient's id."""
        try:
            yield
        except (Failure, NotServed, MemoryError):
            raise
        except requests.Timeout:
            raise Unavailable("it did not answer in time") from None
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError) as error:
            raise self._connection_fault(error) from None
        except Exception:  # the JSON, multipart and DICOM parsers raise many kinds
            raise Faulted(if_unreadable) from None

    def _connection_fault(self, error: BaseException | None) -> Exception:
        while error:
            if isinstance(error, ssl.SSLCertVerificationError):
                return InputError(
                    f"{self._name}: its certificate is not trusted ({error.verify_message}). Use the host name that is "
                    "in the certificate, and name its authority's PEM file as `pacs.ca` in site.yaml."
                )
            if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                return Unavailable(f"TLS failed with {error.reason}; see `url` and `certificate` under `pacs:`")
            if isinstance(error, OSError) and error.strerror and error.errno != errno.EPIPE:
                return Unavailable(error.strerror.lower())
            error = error.__cause__ or error.__context__
        return Unavailable("the connection was cut")


def _text(result: dict, keyword: str) -> str:
    values = result.get(_TAGS[keyword], {}).get("Value") or []
    return "\\".join("" if value is None else str(value) for value in values).strip(" \0")
