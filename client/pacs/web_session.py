"""HTTP to a DICOMweb server: its credentials, whom to trust, and what its faults mean."""

import base64
import codecs
import errno
import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter

from cxrfed.client.config.listen_settings import key_of
from cxrfed.client.config.pacs_settings import CREDENTIALS_VARIABLE, PacsSettings
from cxrfed.client.config.site_file import named_path
from cxrfed.client.images.film import MAX_FILE_BYTES
from cxrfed.client.pacs.archive import (
    TOO_LARGE,
    Declined,
    Faulted,
    NotServed,
    Unavailable,
    tls_context,
)
from cxrfed.common.errors import Failure, InputError

_BUSY = (408, 429, 502, 503, 504)
_MAX_CREDENTIAL_BYTES = 1 << 16


def authorization(site: Path, settings: PacsSettings) -> str | None:
    """The header for `user:password` or a token. No message quotes either."""
    key = key_of(settings)
    # The variable holds the PACS's password, which another server must not see.
    source, secret = (
        CREDENTIALS_VARIABLE,
        os.fsencode(os.environ.get(CREDENTIALS_VARIABLE, "") if key == "pacs" else ""),
    )
    if settings.credentials:
        try:
            with named_path(site, settings.credentials).open("rb") as file:
                source, secret = file.name, file.read(_MAX_CREDENTIAL_BYTES + 1)
        except OSError as error:
            # The name is not shown: it may be the password itself.
            raise InputError(
                f"{site / 'site.yaml'}: the file that `{key}.credentials` names cannot be read ({error.strerror}). "
                "Name a file that holds user:password, or a token."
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


class _Trusting(HTTPAdapter):
    """Verifies by the given context alone. requests would add certifi's authorities to it."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        super().__init__()

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs, ssl_context=self._context)

    def cert_verify(self, *args: Any, **kwargs: Any) -> None:
        pass


class WebSession(requests.Session):
    """Sends one `method` alone, to the named server alone: no redirect, and no proxy or .netrc from the environment."""

    def __init__(self, site: Path, settings: PacsSettings, pace: Callable[[], None], method: str) -> None:
        super().__init__()
        self._name, self._key, self._method = settings.name, key_of(settings), method
        is_here = urlsplit(self._name).hostname in ("localhost", "127.0.0.1", "::1")
        if authorization(site, settings) and not (settings.encrypted or is_here or settings.allow_plain_http):
            raise InputError(
                f"{site / 'site.yaml'}: the PACS's credentials would cross the network unencrypted. Give an https:// "
                f"`url`, or put `allow_plain_http: true` under `{self._key}:`."
            )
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
        assert method == self._method
        headers = {"Accept": self.accept}  # and not dicomweb-client's, whose Host lacks the port
        body, kind = kwargs.get("data"), kwargs.get("content_type")
        if kind:
            headers["Content-Type"] = kind
        # Read each time, since tokens are renewed while a long pull runs.
        if credentials := authorization(self._site, self._settings):
            headers["Authorization"] = credentials
        self._pace()
        timeout = self._settings.timeout
        with super().request(method, url, data=body, headers=headers, stream=True, timeout=timeout) as response:
            self._check(response)
            reply = bytearray()
            for block in response.iter_content(1 << 20):
                reply += block
                if len(reply) > MAX_FILE_BYTES:
                    raise NotServed(TOO_LARGE)
        response._content = bytes(reply)
        # PS3.18 8.3.4.4.1
        self.says_more = response.status_code == 206 or "additional results" in response.headers.get("Warning", "")
        return response

    def _check(self, response: requests.Response) -> None:
        self.status = status = response.status_code
        name = self._settings.name
        if 300 <= status < 400:
            raise InputError(
                f"{name}: redirects elsewhere (HTTP {status}), which is never followed. Give the final address as "
                f"`{self._key}.url` in site.yaml."
            )
        if status == 401:
            raise InputError(
                f"{name}: wants other credentials (HTTP 401). Put user:password or a token in a file named by "
                f"`{self._key}.credentials` in site.yaml{f', or in {CREDENTIALS_VARIABLE}' * (self._key == 'pacs')}."
            )
        if status in _BUSY:
            wait = response.headers.get("Retry-After", "")
            raise Unavailable(f"it is busy (HTTP {status})", float(wait) if wait.isdecimal() else 0)
        # STOW-RS says in the body of a 409 why it did not store (PS3.18 10.5.3).
        if status >= 400 and (self._method, status) != ("POST", 409):
            raise (Faulted if status >= 500 and status != 501 else Declined)(f"the PACS answered HTTP {status}")

    @contextmanager
    def explained(self, if_unreadable: str) -> Iterator[None]:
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
                    f"in the certificate, and name its authority's PEM file as `{self._key}.ca` in site.yaml."
                )
            if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                return Unavailable(f"TLS failed with {error.reason}; see `url` and `certificate` under `{self._key}:`")
            if isinstance(error, OSError) and error.strerror and error.errno != errno.EPIPE:
                return Unavailable(error.strerror.lower())
            error = error.__cause__ or error.__context__
        return Unavailable("the connection was cut")
