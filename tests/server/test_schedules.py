"""Hundreds of schedules of faults, played against the real job, hospitals and secure sum on a clock of their own.

Only local training is replaced: each site moves a weight that is its own, so the model shows who was counted.
"""

import dataclasses
import math
import pickle
import tempfile
import threading
from pathlib import Path
from unittest import mock

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from torch import nn

from cxrfed.client.answers.app import call, make_client_app
from cxrfed.client.answers.responder import Responder
from cxrfed.client.config.policy import Policy
from cxrfed.client.images import lungs
from cxrfed.common import plugins
from cxrfed.common.config.settings import Deployment, Simulation
from cxrfed.common.metrics.calibration import SiteContrast
from cxrfed.common.models.folder import load_model
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import Done
from cxrfed.server.app import Coordinator
from cxrfed.server.federation.clock import VirtualClock
from cxrfed.server.federation.progress import Progress
from cxrfed.server.federation.replies import Failed
from cxrfed.server.federation.waiting import QuorumPolicy
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.jobs.train_job import TrainJob
from cxrfed.server.strategies.fedavg import FedAvg
from cxrfed.server.transport.grid import Member, SiteGrid
from cxrfed.simulation.phantoms import PhantomSite, write_site
from cxrfed.simulation.sites import SimulatedSite
from tests.support import rounds

NAMES = "abcdef"
ROUNDS, DEADLINE, TICK = 2, 200, 11
FIRST_MARK = 6  # after the normalisation's six numbers come the backbone's weights
STAMP = FIRST_MARK + len(NAMES)
SITE = st.integers(0, len(NAMES) - 1)
TICKS = st.sampled_from([0, 1, 1, 1, 2, 3, 12])


class Killed(BaseException):
    pass


def remembering(function):
    """All sites hold the same films, so the same arrays are worked out again and again."""
    known = {}

    def remembered(*arguments):
        if (key := pickle.dumps(arguments)) not in known:
            known[key] = function(*arguments)
        return known[key].copy()

    return remembered


def stamp(number, retry):
    return number / 16 + retry / 256


def marking_stage(stage, optimizer, films, loss, request, seed, methods):
    """Stands in for `train_stage`."""
    marks = stage.backbone[2].weight.data.view(-1)
    marks[NAMES.index(World.answering)] += 1
    marks[STAMP - FIRST_MARK] += stamp(request.round, request.retry)
    return 1.0


@dataclasses.dataclass
class Site:
    """A hospital's context, and the state of its client."""

    name: str
    folder: Path
    all_films: object
    node_id: int = 0
    dropped_films: int = 0
    app: object = None  # None while its client is down
    heard: float = -math.inf
    busy_until: float = 0.0
    working_on: object = None
    is_simulated = False

    def policy(self):
        return Policy(min_patients=1, allow_unmasked_updates=True)

    def admit(self, plan, policy):
        pass

    def films_changed(self):
        return False

    def films(self, spec, *_, **__):
        splits = {split: films[self.dropped_films % 3 :] for split, films in self.all_films.splits.items()}
        return dataclasses.replace(self.all_films, splits=splits)

    def __getattr__(self, name):
        if name.startswith("note_"):
            return lambda *_: None
        raise AttributeError(name)

    def run_folder(self, run):
        return self.folder

    def ledger(self, run, policy):
        return mock.Mock()

    def start(self):
        self.app, self.working_on = make_client_app(Responder(self.name, self, torch.device("cpu"))), None


class World(SiteGrid, VirtualClock):
    """The server runs in a thread, which gives way to the schedule whenever it would wait."""

    answering = ""

    def __init__(self, sites):
        SiteGrid.__init__(self)
        VirtualClock.__init__(self)
        self.sites, self.invited, self.mail, self.replies = sites, {}, {}, []
        self.server_turn, self.our_turn = threading.Semaphore(0), threading.Semaphore(0)
        self.kill, self.echo = False, False

    def members(self):
        return dict(self.invited)

    def deliver(self, message):
        self.mail[message.metadata.dst_node_id] = message

    def withdraw(self, message_ids):
        ids = set(message_ids)
        self.mail = {node: each for node, each in self.mail.items() if each.metadata.message_id not in ids}

    def silent_for(self, site):
        return self.now() - self.sites[site].heard

    def give_way(self):
        self.our_turn.release()
        self.server_turn.acquire()
        if self.kill:
            raise Killed

    def sleep(self, seconds):
        self.give_way()

    def pull_messages(self, message_ids):
        """Late and repeated replies get through too, which the real transport would stop."""
        self.give_way()
        replies, self.replies = self.replies, []
        return replies

    def let_sites_work(self):
        VirtualClock.sleep(self, TICK)
        for site in self.sites.values():
            if not site.app or site.name not in self.invited:
                continue
            site.heard = self.now()
            site.working_on = site.working_on or self.mail.get(site.node_id)
            if site.working_on and self.now() >= site.busy_until:
                World.answering = site.name
                reply, site.working_on = call(site.app, site.working_on), None
                self.withdraw([reply.metadata.reply_to_message_id])
                self.replies += [reply] * (2 if self.echo else 1)


class Audited(FedAvg):
    def __init__(self, settings, truth):
        super().__init__(settings)
        self.truth = truth

    def run_round(self, federation, state, round):
        outcome = super().run_round(federation, state, round)
        if not isinstance(outcome, Failed):
            change = outcome[0].current - state.current
            shares = {name: share for name, share in zip(NAMES, change[FIRST_MARK:STAMP]) if abs(share) > 1e-4}
            weights = {name: federation.roster.descriptions[name].weights[-1] for name in shares}
            # Each reply counts once, with its site's weight, and none is from another round or attempt.
            assert shares == pytest.approx(
                {name: each / sum(weights.values()) for name, each in weights.items()}, abs=1e-4
            )
            assert change[STAMP] == pytest.approx(stamp(round.number, round.retry), abs=1e-4)
            assert len(shares) >= (2 if federation.plan.secure else 1)
            self.truth[round.number] = sorted(shares)
        return outcome


class Schedule(RuleBasedStateMachine):
    settings_of_run = films = None
    secure = False
    phases_hit = None

    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        root = Path(self.scratch.name)
        self.world = World({name: Site(name, root / name, self.films) for name in NAMES})
        self.folder = RunFolder(root / "run", self.settings_of_run)
        self.folder.path.mkdir()
        self.thread, self.error, self.truth, self.revoked = None, None, {}, {}
        self.quorum, self.node_ids = None, iter(range(2, 1000))

    # The server.

    def serve(self):
        try:
            job = TrainJob.of(self.folder, secure=self.secure)
            job = dataclasses.replace(job, strategy=Audited(self.folder.settings, self.truth))
            policy = QuorumPolicy(DEADLINE, self.quorum)
            coordinator = Coordinator(policy, Progress(ROUNDS), self.world, sites_hold_weights=True)
            job.run(coordinator.federation(job, self.folder, self.world), self.folder)
        except Killed:
            pass
        except BaseException as error:
            self.error = error
        self.thread = None
        self.world.our_turn.release()

    def start_server(self):
        self.world.kill, self.world.mail = False, {}
        self.thread = threading.Thread(target=self.serve, daemon=True)
        self.thread.start()
        self.world.our_turn.acquire()

    def stop_server(self):
        if self.thread:
            self.world.kill = True
            self.world.server_turn.release()
            self.world.our_turn.acquire()

    def tick(self, count):
        for _ in range(count):
            if self.thread:
                self.world.let_sites_work()
                self.world.server_turn.release()
                self.world.our_turn.acquire()
            if self.error:
                raise self.error

    # The members.

    def fewest(self, invited):
        return max(self.quorum or invited // 2 + 1, 2 if self.secure else 1)

    def member(self, index):
        """Also notes which request the fault strikes during."""
        self.phases_hit.update(wire.kind_of(message) for message in self.world.mail.values())
        names = sorted(self.world.invited)
        return self.world.sites[names[index % len(names)]]

    def enrol(self, name):
        site = self.world.sites[name]
        site.node_id = next(self.node_ids)
        self.world.invited[name] = Member(site.node_id, False)
        site.start()

    @initialize(count=st.integers(2, 4), quorum=st.sampled_from([None, None, 1, 2]), head_start=st.integers(0, 30))
    def begin(self, count, quorum, head_start):
        self.quorum = quorum
        for name in NAMES[:count]:
            self.enrol(name)
        self.start_server()
        # Hypothesis favours small numbers, and the hand-over is the last of many exchanges.
        if head_start % 8 == 7:
            while self.thread and "Finish" not in map(wire.kind_of, self.world.mail.values()):
                self.tick(1)
        else:
            self.tick(head_start if self.secure else head_start // 2)

    @rule(index=SITE, ticks=TICKS)
    def kill_site(self, index, ticks):
        self.member(index).app = None
        self.tick(ticks)

    @rule(index=SITE, ticks=TICKS, change_films=st.booleans())
    def restart_site(self, index, ticks, change_films):
        site = self.member(index)
        site.dropped_films += change_films
        site.start()
        self.tick(ticks)

    @rule(index=SITE, ticks=TICKS, seconds=st.sampled_from([30, DEADLINE + 30]), echo=st.booleans())
    def delay_site(self, index, ticks, seconds, echo):
        self.member(index).busy_until, self.world.echo = self.world.now() + seconds, echo
        self.tick(ticks)

    @precondition(lambda self: len(self.world.invited) < len(NAMES))
    @rule(index=SITE, ticks=TICKS)
    def invite(self, index, ticks):
        outsiders = [name for name in NAMES if name not in self.world.invited]
        self.enrol(outsiders[index % len(outsiders)])
        self.tick(ticks)

    @precondition(lambda self: len(self.world.invited) > self.fewest(len(self.world.invited) - 1))
    @rule(index=SITE, ticks=TICKS)
    def revoke(self, index, ticks):
        site = self.member(index)
        del self.world.invited[site.name]
        site.app = None
        self.revoked.setdefault(site.name, len(rounds(self.folder.path)))
        self.tick(ticks)

    @precondition(lambda self: self.thread)
    @rule(ticks=TICKS)
    def restart_server(self, ticks):
        self.member(0)
        self.stop_server()
        self.start_server()
        self.tick(ticks)

    def teardown(self):
        try:
            if self.world.invited and not self.error:
                self.finish_with_a_bare_quorum()
                self.check_the_record()
        finally:
            self.stop_server()
            self.scratch.cleanup()

    def finish_with_a_bare_quorum(self):
        sites = sorted((self.world.sites[name] for name in self.world.invited), key=lambda site: not site.app)
        for site in sites[: self.fewest(len(sites))]:
            if not site.app:
                site.start()
        self.tick(600)
        assert self.folder.finished and not self.thread, "a quorum stayed up, and the run did not end"

    def check_the_record(self):
        assert {line["round"]: line["sites"] for line in rounds(self.folder.path)} == self.truth
        assert sorted(self.truth) == list(range(1, ROUNDS + 1))
        record = load_model(self.folder.model)[1]
        kept, card = record.provenance.kept_round, record.provenance.contributions
        spans = {(): "", (1,): "1", (2,): "2", (1, 2): "1–2"}
        for name in NAMES:
            took_part = tuple(number for number, sites in sorted(self.truth.items()) if name in sites)
            assert (card[name].rounds if name in card else "") == spans[took_part]
            assert (name in record.provenance.training_films) == any(number <= kept for number in took_part)
            if name in card and card[name].left:
                assert name in self.revoked
            if took_part and took_part[0] <= self.revoked.get(name, -1) < ROUNDS:
                assert "revoked" in card[name].left


@pytest.mark.slow
@pytest.mark.parametrize("secure", [False, True])
def test_whenever_a_quorum_stays_up_the_run_ends_with_a_true_record(tmp_path, monkeypatch, secure):
    def backbone():
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4))

    monkeypatch.setattr(plugins, "_given", {("backbones", "marks"): backbone})
    monkeypatch.setattr("cxrfed.client.answers.plain_handler.train_stage", marking_stage)
    # These are not under test, and would take most of the time. The card is checked in model.json.
    monkeypatch.setattr("cxrfed.common.models.folder.render_card", lambda *_: "")
    monkeypatch.setattr(Responder, "_finish", lambda *_: Done())
    monkeypatch.setattr("cxrfed.server.jobs.conclusion.write_run_report", lambda *_: None)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr("cxrfed.client.scoring.scores.blank_lungs", remembering(lungs.blank_lungs))
    monkeypatch.setattr(SiteContrast, "losses", remembering(SiteContrast.losses))
    words = ["model=marks", "model.side=32", "model.head=linear", "model.weights=random", "smoothing=0.5"]
    settings = parse_settings(Deployment, [*words, f"rounds={ROUNDS}", "recipe.lung_crop=false"])
    site = SimulatedSite("any", (write_site(tmp_path / "any", PhantomSite((15, 15, 15))),))
    phases = set()
    known = {"settings_of_run": settings, "films": site.read_films(Simulation(), settings.spec), "phases_hit": phases}
    machine = type("Schedules", (Schedule,), known | {"secure": secure})
    limits = hypothesis.settings(
        max_examples=100, stateful_step_count=8, suppress_health_check=list(hypothesis.HealthCheck)
    )
    run_state_machine_as_test(machine, settings=limits)
    assert phases >= {"Describe", "Evaluate", "Finish"} | (
        {"StartSum", "KeyShare", "Mask", "Unmask"} if secure else {"Train"}
    )
