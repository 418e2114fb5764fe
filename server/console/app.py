"""The coordinator's console: a read-only page on loopback, behind a token."""

import contextlib
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import uvicorn
import yaml
from markdown_it import MarkdownIt
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from cxrfed.common.errors import Failure, InputError
from cxrfed.common.pages.render import render
from cxrfed.common.storage import write_whole
from cxrfed.server.console.counts import read_counts
from cxrfed.server.console.view import page_values, with_code
from cxrfed.server.jobs.queue import JobEntry, JobQueue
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


def _render(template: str, **values: Any) -> str:
    return render("cxrfed.server.console", template, with_code=with_code, **values)


def _job_page(queue: JobQueue, entry: JobEntry, name: str) -> str | bytes | None:
    title, log = f"Job {entry.number}: {name}", queue.log_file(entry.number)
    file = next((file for result, file in queue.results_of(entry).items() if result == name), None)
    if name == "settings":
        return _render(
            "job.html", title=title, text=yaml.safe_dump(entry.settings, sort_keys=False, allow_unicode=True)
        )
    if name == "log" and log.exists():
        return _render("job.html", title=title, text=log.read_text("utf-8", "replace"))
    if name == "counts" and file:
        return _render("job.html", title=title, counts=read_counts(file))
    if name == "card" and file:
        # This preset takes HTML in the card for text.
        return _render(
            "job.html", title=title, card=MarkdownIt("js-default").render(file.read_text("utf-8", "replace"))
        )
    return file.read_bytes() if file else None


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
            try:
                response = await call_next(request)
            except (InputError, OSError) as error:
                response = PlainTextResponse(str(error), 500)
        response.headers.update(_HEADERS)
        return response

    def page(request: Request) -> Response:
        nonce = secrets.token_urlsafe(16)
        html = _render("console.html", token=token, nonce=nonce, **page_values(queue))
        policy = f"{_POLICY}; script-src 'nonce-{nonce}'; connect-src 'self'"
        return HTMLResponse(html, headers={"content-security-policy": policy})

    def job_page(request: Request) -> Response:
        entry = queue.get(request.path_params["number"] % 10**9)
        if not entry or (html := _job_page(queue, entry, request.path_params["name"])) is None:
            return PlainTextResponse("That job has no such page.", 404)
        # Whoever can write a run's folder must not thereby run scripts that read the token.
        return HTMLResponse(html, headers={"content-security-policy": f"{_POLICY}; sandbox"})

    routes = [Route("/", page), Route("/{name}/{number:int}", job_page)]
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
