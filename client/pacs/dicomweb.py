"""A PACS by DICOMweb: QIDO-RS (PS3.18 10.6) and WADO-RS (10.4)."""

import base64
import codecs
import errno
import json
import os
import ssl
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import requests
from dicomweb_client import DICOMwebClient
from pydicom import Dataset
from pydicom.tag import Tag
from requests.adapters import HTTPAdapter

from cxrfed.client.config.pacs_settings import CREDENTIALS_VARIABLE, PacsSettings
from cxrfed.client.config.site_file import named_path
from cxrfed.client.images.film import MAX_FILE_BYTES
from cxrfed.client.pacs.archive import (
    LOSSLESS,
    LOSSY,
    MAX_MATCHES,
    RETURN_KEYS,
    TOO_LARGE,
    TOO_MANY,
    UNIQUE_KEYS,
    Declined,
    Faulted,
    FindReply,
    Keys,
    Level,
    Match,
    NotServed,
    Place,
    Unavailable,
    tls_context,
)
from cxrfed.common.errors import Failure, InputError

_PAGE = 100
_BUSY = (408, 429, 502, 503, 504)
_DECLINED = (400, 406, 415, 422, 501)
_RESOURCES: dict[Level, str] = {"STUDY": "studies", "SERIES": "series", "IMAGE": "instances"}
_MAX_CREDENTIAL_BYTES = 1 << 16
_PLAIN_MARKS = ",*?/:"  # RFC 3986 3.4 allows them in a query as they are
_JSON, _DICOM = "application/dicom+json", 'multipart/related; type="application/dicom"'
# Archives differ in what they accept, so each request has several forms, of which the first is the best.
# Of a search: how to ask for the optional tags, the limit, and the media types.
_SEARCHES = (
    ("list", _PAGE, f"{_JSON}, application/json"),
    ("each", _PAGE, _JSON),
    ("all", None, _JSON),
    (None, None, _JSON),
    (None, None, "application/json"),
)
_ANY_SYNTAX = (f"{_DICOM}; transfer-syntax=*", _DICOM, "application/dicom; transfer-syntax=*", "application/dicom")
_LOSSLESS, _LOSSY = ([f"{_DICOM}; transfer-syntax={syntax}" for syntax in each] for each in (LOSSLESS, LOSSY))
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
        self.accept = ""
        self.status = 0
        self.says_more = False
        if settings.encrypted:
            self.mount("https://", _Trusting(tls_context(site, settings)))

    def get_redirect_target(self, resp: requests.Response) -> None:
        return None

    def request(self, method: Any, url: Any, *args: Any, **kwargs: Any) -> requests.Response:
        assert method == "GET"
        headers = {"Accept": self.accept}  # and not dicomweb-client's, whose Host lacks the port
        # Read each time, since tokens are renewed while a long pull runs.
        if credentials := authorization(self._site, self._settings):
            headers["Authorization"] = credentials
        self._pace()
        with super().request(method, url, headers=headers, stream=True, timeout=self._settings.timeout) as response:
            self._check(response)
            body = bytearray()
            for block in response.iter_content(1 << 20):
                body += block
                if len(body) > MAX_FILE_BYTES:
                    raise NotServed(TOO_LARGE)
        response._content = bytes(body)
        # PS3.18 8.3.4.4.1
        self.says_more = response.status_code == 206 or "additional results" in response.headers.get("Warning", "")
        return response

    def _check(self, response: requests.Response) -> None:
        self.status = status = response.status_code
        name = self._settings.name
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
            raise (Faulted if status >= 500 and status != 501 else Declined)(f"the PACS answered HTTP {status}")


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
        self._longest_page: Counter[Level] = Counter()
        self._searches: dict[Level, tuple] = {}  # the form that has worked
        self._retrieval = ""  # likewise
        self._has_paged = False

    def close(self) -> None:
        self._session.close()

    def find(self, level: Level, keys: Keys) -> FindReply:
        reply = self._all_pages(level, keys)
        # Debian's Orthanc 1.10 does not decode percent signs, and so finds nothing for an id such as "12 34".
        plain = {keyword: _unencoded(value) if isinstance(value, str) else value for keyword, value in keys.items()}
        return reply if reply.matches or plain == keys else self._all_pages(level, plain)

    def _all_pages(self, level: Level, keys: Keys) -> FindReply:
        """Pages on while the server says that there is more, or a page is as long as any that it has given."""
        page = self._first_page(level, keys)
        rows, uid, promised, overlaps = [], itemgetter(UNIQUE_KEYS[level]), False, False
        while page:
            rows += page
            if len(rows) > MAX_MATCHES:
                raise NotServed(TOO_MANY)
            promised = self._session.says_more
            if not promised and len(page) < self._longest_page[level]:
                break
            self._longest_page[level] = max(len(page), self._longest_page[level])
            last, page = page, self._later_page(level, keys, len(rows))
            # The same again means that the server ignores offsets, unless it has nothing at an offset past the end.
            if page == last and self._later_page(level, keys, MAX_MATCHES):
                break
            self._has_paged |= bool(page)
            if not set(map(uid, page)).isdisjoint(map(uid, rows)) and page != last:
                # Pages that overlap have left something out, unless rows are repeated within a page too.
                astride = self._later_page(level, keys, len(rows) - 1)
                overlaps |= all(len(set(map(uid, each))) == len(each) > 1 for each in (last, astride))
        return FindReply.of(level, rows, capped=promised or overlaps)

    def _first_page(self, level: Level, keys: Keys) -> list[Match]:
        refusals = []
        for form in [self._searches[level]] if level in self._searches else _SEARCHES:
            try:
                page = self._page(level, keys, 0, *form)
            except Declined as refusal:
                if self._session.status == 404 and level in self._searches:
                    return []  # some servers' word for no match
                refusals.append(refusal)
            else:
                self._searches[level] = form
                return page
        raise refusals[0]

    def _later_page(self, level: Level, keys: Keys, offset: int) -> list[Match]:
        """Some servers refuse any offset, and some one past the end."""
        try:
            return self._page(level, keys, offset, *self._searches[level])
        except Declined:
            if self._has_paged and self._session.status not in (400, 404, 416):
                raise
            return []

    def _page(self, level: Level, keys: Keys, offset: int, fields: str, limit: int, accept: str) -> list[Match]:
        query: dict[str, Any] = {
            key: value if isinstance(value, str) else ",".join(value) for key, value in keys.items()
        }
        path = ""
        for above, resource in _RESOURCES.items():
            if above == level:
                break
            if UNIQUE_KEYS[above] in query:
                path += f"/{resource}/{query.pop(UNIQUE_KEYS[above])}"
        wanted = RETURN_KEYS[level]
        included = {"list": ",".join(map(_TAGS.__getitem__, wanted)), "each": wanted}.get(fields, fields)
        query |= {
            key: value for key, value in (("includefield", included), ("limit", limit), ("offset", offset)) if value
        }
        self._session.accept = accept
        with self._explained("the reply is not DICOM JSON"):
            encoded = urlencode(query, doseq=True, safe=_PLAIN_MARKS, quote_via=quote)
            body = self._session.get(f"{self._name}{path}/{_RESOURCES[level]}?{encoded}").content
            results = json.loads(body.decode(errors="replace") or "[]")
            results = [results] if isinstance(results, dict) else results
            return [{keyword: _text(result, keyword) for keyword in wanted} for result in results]

    def retrieve(self, place: Place, take: Callable[[Dataset], None]) -> None:
        """A lossy syntax is asked for only once the server has declined all others, since it might convert to it."""
        forms = sorted([*_ANY_SYNTAX, *_LOSSLESS], key=lambda form: form != self._retrieval)
        forms = [form for form in forms if len(place) == 3 or form.startswith(_DICOM)]  # one part is one film
        refusals: list[Declined] = []
        for form in (*forms, *_LOSSY):
            try:
                instances = self._instances(place, form)
            except Declined as refusal:
                refusals.append(refusal)
                # Some servers fail on a syntax instead of declining it.
                is_new = not self._retrieval and form in forms[:-1] and self._session.status >= 500
                if self._session.status not in _DECLINED and not is_new:
                    raise
                continue
            if form in forms:
                self._retrieval = form
            if self._session.says_more and len(place) < 3:
                raise NotServed("the PACS sent only a part (HTTP 206)")
            for instance in instances:
                take(instance)
            return
        raise refusals[0]

    def _instances(self, place: Place, accept: str) -> list[Dataset]:
        self._session.accept = accept
        with self._explained("the reply is not DICOM, or is cut short"):
            if len(place) == 3:
                return [self._client.retrieve_instance(place[0], place[1], place[2])]
            return (
                self._client.retrieve_series(place[0], place[1]) if place[1:] else self._client.retrieve_study(place[0])
            )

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
