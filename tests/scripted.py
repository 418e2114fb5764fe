"""Federations in this process, with the real messages and the real secure sum, on a clock of their own."""

import dataclasses

import torch
from flwr.app import Message

from cxrfed.client.answers.app import call, make_client_app
from cxrfed.client.answers.responder import Responder
from cxrfed.client.answers.secagg import SecureSum
from cxrfed.client.answers.site_context import HospitalContext
from cxrfed.client.hospital import Hospital
from cxrfed.client.refusal import Refuse
from cxrfed.client.state import StateFolder
from cxrfed.common.config.settings import Deployment
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import Description, KeyShare, Mask, Refusal, Request, StartSum, Unmask
from cxrfed.common.protocol.sums import sum_format, summand
from cxrfed.common.protocol.vector import Layout
from cxrfed.server.app import Coordinator
from cxrfed.server.federation.clock import VirtualClock
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.progress import Progress
from cxrfed.server.federation.waiting import QuorumPolicy
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.jobs.start import wants_secure_sums
from cxrfed.server.jobs.train_job import TrainJob
from cxrfed.server.transport.grid import Member, SiteGrid
from tests.support import PLAN, TINY


def plan_for(model, secure=False):
    return dataclasses.replace(PLAN, model=model.spec, secure=secure, min_contributors=2 if secure else 1)


def by_stage(first, second):
    """A site's weight in each part of a hierarchical model: the four answers, and then the two stages."""
    return first, first, second, second, first, second


class Scripted(SiteGrid):
    """Sites that give scripted updates.

    By site: `weights` has its weight in each part, `silent` the one request that it does not answer, and `demands` the
    contributors that it demands, if not as many as the plan.
    """

    def __init__(self, model, weights, answer, folder=None, silent=None, demands=None):
        super().__init__()
        self.model, self.layout, self.weights, self.answer = model, Layout(model), weights, answer
        self.folder, self.silent, self.demands = folder, silent or {}, demands or {}
        self.clock, self.sums, self.replies = VirtualClock(), {}, []

    def members(self):
        return {name: Member(node, False) for node, name in enumerate(self.weights, 2)}

    def reply(self, name, request):
        if isinstance(request, StartSum):
            part = summand(request.work, self.answer(name, request.work), self.layout)
            form = sum_format(request.work, self.model, self.layout)
            self.sums[name] = SecureSum(request, part, form, self.folder / name, self.demands.get(name, 2))
            return self.sums[name].keys()
        if isinstance(request, KeyShare | Mask | Unmask):
            return getattr(self.sums[name], type(request).__name__.lower().removeprefix("key"))(request)
        return self.answer(name, request)

    def deliver(self, message):
        name, request = list(self.weights)[message.metadata.dst_node_id - 2], wire.decode(message.content, Request)
        if self.silent.get(name) is type(request):
            del self.silent[name]
            return
        try:
            reply = self.reply(name, request)
        except Refuse as refusal:
            reply = Refusal(refusal.code)
        self.replies.append(Message(wire.encode(reply), reply_to=message))

    def pull_messages(self, message_ids):
        replies, self.replies = self.replies, []
        self.clock.sleep(0 if replies else 5)
        return replies

    def federation(self, secure=False):
        plan = plan_for(self.model, secure)
        federation = Federation(self, plan, self.model, QuorumPolicy(deadline=8), Progress(1), self.clock)
        for name, member in self.members().items():
            films = ((10,) * 6,) * 3
            demanded = self.demands.get(name, plan.min_contributors)
            described = Description(films, (10,) * 3, 0, True, self.weights[name], demanded)
            federation.roster.note(name, member, described)
        return federation


class Hospitals(SiteGrid):
    """Real hospitals, each with a state folder under `root`. One is dead while `is_dead(name, request)`."""

    def __init__(self, root, folders, is_dead=lambda name, request: False):
        super().__init__()
        self.root, self.names, self.is_dead = root, [folder.name for folder in folders], is_dead
        self.clock, self.replies, self.received = VirtualClock(), [], {name: [] for name in self.names}
        self.apps = [
            make_client_app(
                Responder(each.name, HospitalContext(Hospital(self.state(each.name), each)), torch.device("cpu"))
            )
            for each in folders
        ]

    def state(self, name):
        return StateFolder(self.root / f"{name}.state")

    def members(self):
        return {name: Member(node, False) for node, name in enumerate(self.names, 2)}

    def deliver(self, message):
        place, request = message.metadata.dst_node_id - 2, wire.decode(message.content, Request)
        if not self.is_dead(self.names[place], request):
            self.received[self.names[place]].append(request)
            self.replies.append(call(self.apps[place], message))

    pull_messages = Scripted.pull_messages

    def train(self, *words):
        settings = parse_settings(Deployment, [*TINY, *words])
        folder = RunFolder(self.root / "run", settings)
        job = TrainJob.of(folder, secure=wants_secure_sums(settings, len(self.names)))
        with folder.claimed():
            policy, progress = QuorumPolicy(8, settings.quorum), Progress(settings.rounds)
            Coordinator(policy, progress, self.clock, sites_hold_weights=True).run(job, folder, self)
        return folder.path
