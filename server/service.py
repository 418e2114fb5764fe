"""The federation's open port, with its health check, status file and console, and the loop over its queue."""

import contextlib
import datetime
import logging
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2_grpc

from cxrfed.common.errors import Failure, InputError
from cxrfed.common.notify import Notifier
from cxrfed.common.terminal import one_line
from cxrfed.server.advice import describe_end
from cxrfed.server.console.app import console
from cxrfed.server.events import Events
from cxrfed.server.jobs.queue import JobEntry, JobQueue
from cxrfed.server.status_file import StatusWriter
from cxrfed.server.transport import certificates
from cxrfed.server.transport.fleet import FleetGrid
from cxrfed.server.transport.invitations import FederationFolder
from cxrfed.server.worker import Worker

log = logging.getLogger(__name__)

_RENEW_DAYS = 30
_POLL_SECONDS = 0.25


@contextlib.contextmanager
def listening(federation: FederationFolder, grid: FleetGrid) -> Iterator[ssl.SSLContext]:
    register = federation.register()
    family = socket.AF_INET6 if ":" in register.bind else socket.AF_INET
    try:
        listener = socket.create_server((register.bind, register.port), family=family)
    except OSError as error:
        raise Failure(
            f"Cannot listen on {register.bind} port {register.port}: {error.strerror}. "
            "Stop what uses the port, or correct `bind` in federation.json."
        ) from error
    config = uvicorn.Config(
        grid.app,
        ssl_certfile=federation.identity,
        log_level="critical",
        lifespan="off",
        ws="none",
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=1,
    )
    config.load()
    assert config.ssl
    config.ssl.minimum_version = ssl.TLSVersion.TLSv1_3
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield config.ssl
    finally:
        server.should_exit = True
        thread.join(5)
        listener.close()


@contextlib.contextmanager
def _health_check(port: int) -> Iterator[None]:
    server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.so_reuseport", 0)])
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    try:
        server.add_insecure_port(f"127.0.0.1:{port}")
    except RuntimeError as error:
        raise Failure(f"--health-port {port}: cannot listen there. Choose a free port.") from error
    server.start()
    try:
        yield
    finally:
        server.stop(0)


def _renew_if_due(federation: FederationFolder) -> None:
    days = (certificates.expiry(federation.identity.read_bytes()) - datetime.datetime.now(datetime.UTC)).days
    if days < _RENEW_DAYS:
        federation.renew()
        log.info("The certificate was near its end, and has been renewed. Hospitals need do nothing.")


@contextlib.contextmanager
def _housekeeping(
    federation: FederationFolder, grid: FleetGrid, worker: Worker, tls: ssl.SSLContext, events: Events | None
) -> Iterator[None]:
    """Each second, write the status, look for events, and keep the certificate fresh."""
    stop = threading.Event()
    status = StatusWriter(federation, grid)

    def tend() -> None:
        identity, stopping = b"", False
        while not stopping:
            stopping = stop.wait(1 if identity else 0)
            # A full disk is reported by the job itself.
            with contextlib.suppress(OSError, InputError, ValueError):
                _renew_if_due(federation)
            with contextlib.suppress(OSError):
                if identity != (identity := federation.identity.read_bytes()):
                    tls.load_cert_chain(federation.identity)
            with contextlib.suppress(OSError, InputError):
                status.write(worker.latest)
            if events:
                with contextlib.suppress(OSError, InputError, ValueError):
                    events.look()
            identity = identity or b"unreadable"

    thread = threading.Thread(target=tend, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(5)


def serve(
    queue: JobQueue,
    *,
    only: int | None = None,
    health_port: int | None = None,
    console_port: int | None = None,
    notify: str | None = None,
) -> JobEntry:
    """Runs the queue until it is interrupted or, with `only`, that one job to its end. Call it with the port's lock."""
    federation = queue.federation
    _renew_if_due(federation)
    grid = FleetGrid(federation)
    worker = Worker(queue, grid, only)
    with contextlib.ExitStack() as stack:
        if health_port:
            stack.enter_context(_health_check(health_port))
        tls = stack.enter_context(listening(federation, grid))
        events = Events(queue, Notifier(notify)) if notify else None
        stack.enter_context(_housekeeping(federation, grid, worker, tls, events))
        log.info(f"Listening for {', '.join(grid.members()) or 'sites'} on port {federation.register().port}.")
        if console_port:
            log.info(f"Console: {stack.enter_context(console(federation, console_port))}")
        if only is None:
            log.info("Waiting for jobs. `flwr-server run`, `count` and `evaluate` queue them.")
        while True:
            entry = worker.run_next()
            if only is not None:
                return entry or queue.require(only)
            if entry is None:
                time.sleep(_POLL_SECONDS)
            elif not entry.is_open:
                log.info(one_line(" ".join([describe_end(entry), *entry.error])))
