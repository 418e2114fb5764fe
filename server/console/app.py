"""The coordinator's console: a read-only page on loopback, behind a token."""

import contextlib
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from cxrfed.common.errors import Failure, InputError
from cxrfed.common.pages.render import render
from cxrfed.common.storage import write_whole
from cxrfed.server.console.view import page_values
from cxrfed.server.jobs.queue import JobQueue
from cxrfed.server.transport.invitations import FederationFolder

# Any port, since an SSH tunnel may have another. A name that an outsider's DNS points here is refused.
_HOSTS = ("127.0.0.1", "localhost")
_TOKEN_BYTES = 24
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'; base-uri 'none'"
_HEADERS = {"cache-control": "no-store", "referrer-policy": "no-referrer", "x-content-type-options": "nosniff"}


def _token(federation: FederationFolder) -> str:
    """It outlasts the server, so that an open page comes back after a restart."""
    file = federation.path / "console.token"
    if not file.exists() or len(file.read_text(errors="replace").strip()) < _TOKEN_BYTES:
        write_whole(file, secrets.token_urlsafe(_TOKEN_BYTES) + "\n", private=True)
    return file.read_text(errors="replace").strip()


def console_app(federation: FederationFolder, token: str) -> Starlette:
    queue = JobQueue(federation)

    async def guard(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        host, _, port = request.headers.get("host", "").lower().partition(":")
        given = request.query_params.get("token", "")
        if host not in _HOSTS or (port and not port.isdecimal()):
            response: Response = PlainTextResponse("Open the console as 127.0.0.1 or localhost.", 400)
        elif not secrets.compare_digest(given.encode(errors="replace"), token.encode()):
            response = PlainTextResponse("Open the address that flwr-server serve printed, with its token.", 403)
        else:
            response = await call_next(request)
        response.headers.update(_HEADERS)
        return response

    def page(request: Request) -> Response:
        nonce = secrets.token_urlsafe(16)
        try:
            html = render("cxrfed.server.console", "console.html", token=token, nonce=nonce, **page_values(queue))
        except (InputError, OSError) as error:
            return PlainTextResponse(str(error), 500)
        policy = f"{_POLICY}; script-src 'nonce-{nonce}'; connect-src 'self'"
        return HTMLResponse(html, headers={"content-security-policy": policy})

    def report(request: Request) -> Response:
        entry = queue.get(request.path_params["number"] % 10**9)
        if not entry or not (file := queue.report_of(entry)):
            return PlainTextResponse("That job has no report.", 404)
        # Whoever can write a run's folder must not thereby run scripts that read the token.
        return HTMLResponse(file.read_bytes(), headers={"content-security-policy": f"{_POLICY}; sandbox"})

    routes = [Route("/", page), Route("/report/{number:int}", report)]
    app = Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)])
    app.router.redirect_slashes = False
    return app


@contextlib.contextmanager
def console(federation: FederationFolder, port: int) -> Iterator[str]:
    """Yields the address to open."""
    token = _token(federation)
    try:
        listener = socket.create_server((_HOSTS[0], port))
    except OSError as error:
        raise Failure(f"--console-port {port}: cannot listen there. Choose a free port.") from error
    config = uvicorn.Config(
        console_app(federation, token),
        log_level="critical",
        lifespan="off",
        ws="none",
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield f"http://{_HOSTS[0]}:{port}/?token={token}"
    finally:
        server.should_exit = True
        thread.join(5)
        listener.close()
