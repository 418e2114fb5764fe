"""A PACS by DICOMweb: QIDO-RS (PS3.18 10.6) and WADO-RS (10.4)."""

import json
from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from dicomweb_client import DICOMwebClient
from pydicom import Dataset
from pydicom.tag import Tag

from cxrfed.client.config.pacs_settings import PacsSettings
from cxrfed.client.pacs.archive import (
    LOSSLESS,
    LOSSY,
    MAX_MATCHES,
    RETURN_KEYS,
    TOO_MANY,
    UNIQUE_KEYS,
    Declined,
    FindReply,
    Keys,
    Level,
    Match,
    NotServed,
    Place,
)
from cxrfed.client.pacs.web_session import WebSession

_PAGE = 100
_DECLINED = (400, 406, 415, 422, 501)
_RESOURCES: dict[Level, str] = {"STUDY": "studies", "SERIES": "series", "IMAGE": "instances"}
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


def _unencoded(value: str) -> str:
    """A key that needs no percent-encoding and still matches `value`, unless that would leave little of it."""
    kept = [character if quote(character, safe=_PLAIN_MARKS) == character else "" for character in value]
    if 2 * sum(map(str.isalnum, kept)) < len(value) - sum(map(str.isspace, value)):
        return value
    # An archive may count a letter beyond ASCII as several characters, or as none.
    return "".join(plain or ("?" if character.isascii() else "*") for plain, character in zip(kept, value))


class WebArchive:
    def __init__(self, site: Path, settings: PacsSettings, pace: Callable[[], None]) -> None:
        self._name = settings.name
        self._session = WebSession(site, settings, pace, "GET")
        self._client = DICOMwebClient(self._name, self._session, permissive_uid=True)
        self._client.set_http_retry_params(retry=False)
        self._longest_page: Counter[Level] = Counter()
        self._searches: dict[Level, tuple] = {}  # the form that has worked
        self._retrieval = ""  # likewise
        self._has_paged = False

    def close(self) -> None:
        self._session.close()

    def find(self, level: Level, keys: Keys, most_rows: int | None = None) -> FindReply:
        reply = self._all_pages(level, keys, most_rows)
        # Debian's Orthanc 1.10 does not decode percent signs, and so finds nothing for an id such as "12 34".
        plain = {keyword: _unencoded(value) if isinstance(value, str) else value for keyword, value in keys.items()}
        return reply if reply.matches or plain == keys else self._all_pages(level, plain, most_rows)

    def _all_pages(self, level: Level, keys: Keys, most_rows: int | None) -> FindReply:
        """Pages on while the server says that there is more, or a page is as long as any that it has given."""
        page = self._first_page(level, keys)
        rows, uid, promised, overlaps = [], itemgetter(UNIQUE_KEYS[level]), False, False
        while page:
            rows += page
            if len(rows) > MAX_MATCHES:
                raise NotServed(TOO_MANY)
            promised = self._session.says_more
            if not promised and (len(page) < self._longest_page[level] or len(rows) == most_rows):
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
        with self._session.explained("the reply is not DICOM JSON"):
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
        with self._session.explained("the reply is not DICOM, or is cut short"):
            if len(place) == 3:
                return [self._client.retrieve_instance(place[0], place[1], place[2])]
            return (
                self._client.retrieve_series(place[0], place[1]) if place[1:] else self._client.retrieve_study(place[0])
            )


def _text(result: dict, keyword: str) -> str:
    values = result.get(_TAGS[keyword], {}).get("Value") or []
    return "\\".join("" if value is None else str(value) for value in values).strip(" \0")
