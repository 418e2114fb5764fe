"""`flwr-client run`: stay connected to each federation, and answer their requests one at a time."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from cxrfed.client import nvidia
from cxrfed.client.answers.app import make_client_app
from cxrfed.client.answers.responder import Responder
from cxrfed.client.answers.site_context import HospitalContext
from cxrfed.client.config.policy import Policy
from cxrfed.client.device import choose_device, describe_device
from cxrfed.client.hospital import Hospital
from cxrfed.client.oversight.activity import Activity, announced
from cxrfed.client.oversight.studies import AwaitsApproval
from cxrfed.client.state import StateFolder
from cxrfed.client.transport.causes import LinkDown
from cxrfed.client.transport.conversation import converse, when_there_is_room
from cxrfed.client.transport.fleet import Link, read_kit
from cxrfed.client.transport.session import open_session
from cxrfed.common.errors import InputError
from cxrfed.common.notify import Notifier
from cxrfed.common.protocol.messages import Plan

log = logging.getLogger(__name__)


@dataclass
class _NotifyingContext(HospitalContext):
    """Tells of each study that awaits approval once, however often the coordinator asks."""

    notifier: Notifier | None = None
    _told: set[str] = field(default_factory=set)

    def admit(self, plan: Plan, policy: Policy) -> None:
        try:
            super().admit(plan, policy)
        except AwaitsApproval as waiting:
            study = waiting.study.summary()
            if self.notifier and study["id"] not in self._told:
                self._told.add(study["id"])
                message = f"A study awaits approval. Read it with `flwr-client studies {study['id']}`."
                facts = {key: study[key] for key in ("id", "run", "site", "coordinator", "title", "purpose", "job")}
                self.notifier.send("awaiting-approval", message, **facts)
            raise


def _links(kits: Sequence[Path], keys: Sequence[Path]) -> list[Link]:
    """There is a key for each kit, or one for all that hold none."""
    if len(keys) == len(kits):
        return list(map(Link, kits, keys))
    if len(keys) > 1:
        raise InputError("--key: give one for each --kit, in the same order, or one for all kits that hold no key.")
    return [Link(kit, keys[0] if keys and not read_kit(kit).private_key else None) for kit in kits]


class _Turns:
    """Each federation's link has a thread, and hands its requests to the main one, which signals can stop."""

    def __init__(self) -> None:
        self._steps: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._links = 0
        self._refusals: list[LinkDown] = []

    def in_turn(self, app: ClientApp, message: Message, context: Context) -> Message:
        reply: Future[Message] = Future()

        def answer() -> None:
            try:
                reply.set_result(app(message, context))
            finally:
                reply.cancel()  # ends the link's thread with the client

        self._steps.put(answer)
        return reply.result()

    def start(self, conversation: Callable[[], None], activity: Activity) -> None:
        ended: Future[None] = Future()

        def end() -> None:
            """A coordinator that turns this site away does not end its work for the others."""
            self._links -= 1
            if isinstance(error := ended.exception(), LinkDown) and self._links:
                log.error(f"error: {error} The client goes on with its other federations.")
                activity.now("stopped", error.lines[0])
                self._refusals.append(error)
            else:
                ended.result()

        def run() -> None:
            try:
                conversation()
                ended.set_result(None)
            except BaseException as error:
                ended.set_exception(error)
            self._steps.put(end)

        self._links += 1
        threading.Thread(target=run, daemon=True).start()

    def take(self) -> None:
        while self._links:
            self._steps.get()()
        if self._refusals:
            raise self._refusals[0]


def serve(
    folder: Path,
    kits: Sequence[Path],
    keys: Sequence[Path],
    state: StateFolder,
    device: str,
    *,
    once: bool,
    notify: str | None = None,
) -> None:
    links, notifier = _links(kits, keys), Notifier(notify) if notify else None
    hospital = when_there_is_room(partial(Hospital, state, folder), links[0])
    policy = hospital.policy()
    when_there_is_room(hospital.opt_outs, links[0])  # a list that cannot be read stops the client before it connects
    chosen, turns = choose_device(device), _Turns()
    shown = describe_device(chosen)
    log.info(f"Computing on {shown}.")
    if device == "auto" and chosen.type == "cpu" and nvidia.driver():
        shown += ", since the GPU cannot be used; the start of the client's log gives the remedy"
    with ExitStack() as stack:
        activities = [stack.enter_context(announced(state, folder, each.kit, shown)) for each in links]
        for link in links:
            link.device, link.session = chosen.type, stack.enter_context(open_session(state.folder, link.kit))
        when_there_is_room(partial(hospital.ledger, policy), links[0])
        for link, activity in zip(links, activities):
            kit = link.kit
            app = make_client_app(
                Responder(kit.site, _NotifyingContext(hospital, kit, kit.evaluate_only, notifier=notifier), chosen)
            )
            audit = hospital.audit_log(kit.site, kit.coordinator)
            turns.start(partial(converse, link, partial(turns.in_turn, app), audit, activity, once=once), activity)
        turns.take()
