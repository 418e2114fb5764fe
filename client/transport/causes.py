"""Why the link is down, and what the hospital can do about it."""

import socket
import ssl

import httpx

from cxrfed.client.transport.proxy import proxy_for
from cxrfed.common import transport
from cxrfed.common.errors import Failure
from cxrfed.common.kit import Kit
from cxrfed.common.protocol.messages import VERSION

_ADVICE = {
    "name": "name lookup failed for {host}. Check this machine's DNS, or set HTTPS_PROXY.",
    "refused": "{address} refused the connection. The coordinator's server is off, or a firewall rejects the port. "
    "Ask the coordinator whether it is running.",
    "firewall": "{address} does not answer. Let outgoing connections to it through the firewall, or set HTTPS_PROXY.",
    "proxy": "the proxy in HTTPS_PROXY did not connect to {address}. Check the proxy, and that the server is on. "
    "If {host} needs no proxy, add it to NO_PROXY.",
    "proxy setting": "HTTPS_PROXY or ALL_PROXY holds no proxy that can be used. Write it as http://HOST:PORT. "
    "If {host} needs no proxy, add it to NO_PROXY.",
    "closed": "{address} took the connection and closed it. The server behind a forwarded port is off, or "
    "something on the way rejects TLS. Ask the coordinator whether it is running.",
    "stopped": "the coordinator's server at {address} has stopped.",
    "cut": "the link to {address} broke or fell silent.",
    "certificate": "the certificate of {address} is not this federation's. If your firewall inspects TLS, exempt "
    "that address. Otherwise ask the coordinator for a current kit.",
    "expired": "the certificate of {address} is out of date by this machine's clock. "
    "Check the clock, then ask the coordinator to run `flwr-server renew`.",
    "uninvited": "the coordinator has not invited this key. Check --key, or ask for a new kit.",
    "revoked": "the coordinator has revoked this key. Ask for a new kit.",
    "clock": "this machine's clock is over 5 minutes from the coordinator's. Synchronise it.",
    "version": "the coordinator runs {theirs}, and this is {ours}. Upgrade the older.",
    "contested": "another client used this kit a moment ago. This one takes over if that one has ended.",
    "duplicate": "another client is running with this kit, and a site has only one. Stop that one first. "
    "If it is not yours, ask the coordinator to revoke the kit.",
    "size": "{address} refuses a reply of this size. Tell the coordinator.",
    "busy": "{address} did not accept the request.",
}
_FINAL = {"uninvited", "revoked", "version", "duplicate"}
_SAID_BY_THE_SERVER = {*_FINAL, "clock", "contested", "size"}
_CERTIFICATE_DATES = (9, 10)  # OpenSSL's "not yet valid" and "has expired"


class LinkDown(Failure):
    def __init__(self, cause: str, kit: Kit, their_version: str = "") -> None:
        ours = transport.describe_version(transport.RELEASE, str(VERSION))
        address = f"{kit.host}:{kit.port}"
        super().__init__(_ADVICE[cause].format(host=kit.host, address=address, ours=ours, theirs=their_version))
        self.cause = cause
        self.final = cause in _FINAL


def explain_failure(error: Exception, kit: Kit, *, reached_before: bool) -> LinkDown:
    """A server that has answered before is not behind a closed firewall."""
    if isinstance(error, httpx.HTTPStatusError):
        said = error.response.text[:20]
        headers = error.response.headers
        theirs = transport.describe_version(
            headers.get(transport.RELEASE_HEADER), headers.get(transport.PROTOCOL_HEADER)
        )
        return LinkDown(said if said in _SAID_BY_THE_SERVER else "busy", kit, theirs)
    cause = _network_cause(error)
    # Behind a proxy, it is the proxy that could not be reached or could not get through.
    proxied = proxy_for(kit.host, kit.port)
    if cause in ("firewall", "closed") and reached_before and not isinstance(error, httpx.ProxyError):
        cause = "cut"
    elif cause in ("name", "refused", "firewall", "closed") and proxied:
        cause = "proxy"
    elif cause == "refused" and reached_before:
        cause = "stopped"
    return LinkDown(cause, kit)


def _network_cause(error: BaseException | None) -> str:
    while error:
        match error:
            case ssl.SSLCertVerificationError():
                return "expired" if error.verify_code in _CERTIFICATE_DATES else "certificate"
            case socket.gaierror():
                return "name"
            case ConnectionRefusedError():
                return "refused"
            case ssl.SSLEOFError() | ConnectionResetError() | BrokenPipeError() | httpx.RemoteProtocolError():
                return "closed"
            case ssl.SSLZeroReturnError():  # what an SSLEOFError is on Debian 12's Python
                return "closed"
        error = error.__cause__ or error.__context__
    return "firewall"
