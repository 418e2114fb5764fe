import dataclasses
import gc
import json
import shutil

import numpy as np
import pytest

from cxrfed.client.answers.secagg import SecureSum
from cxrfed.client.refusal import Refuse
from cxrfed.common.config.settings import ModelSpec, Preprocessing
from cxrfed.common.errors import Failure
from cxrfed.common.models.network import Classifier
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.fixed_point import OutOfRange, check_range
from cxrfed.common.protocol.messages import Code, KeyShare, Mask, Masked, StartSum, Train, Unmask, Update, Weights
from cxrfed.common.protocol.sums import sum_format, summand
from cxrfed.common.protocol.vector import Layout, to_vector
from cxrfed.server.federation.replies import Cause, Sum
from cxrfed.server.strategies.fedavg import mean_from_sum
from cxrfed.simulation.phantoms import PhantomSite, write_federation
from tests.scripted import Scripted, by_stage, plan_for
from tests.support import THREE_ROUNDS, TINY, command, metrics, rounds, simulate, wait_until, weights
from tests.visits import Visit

MODEL = Classifier(
    ModelSpec("test_efficientnet", hierarchy="hierarchical", preprocessing=Preprocessing(32), head="linear")
)
LAYOUT, START = Layout(MODEL), to_vector(MODEL)
SECURE = plan_for(MODEL, secure=True)
TRAIN = Train(SECURE, Weights(LAYOUT.digest, START), 1, 0.1)
FORM = sum_format(TRAIN, MODEL, LAYOUT)
FILMS = {"a": (50_000, 9), "b": (50_000, 9), "c": (7, 7), "d": (900, 20)}


def trained(name):
    random = np.random.default_rng(ord(name))
    variances = 10 ** random.uniform(-4, 4, LAYOUT.size)
    changes = random.uniform(-3.8, 3.8, LAYOUT.size) * ~LAYOUT.is_integer
    return np.where(LAYOUT.is_variance, variances, START + changes).astype("f4")


class Members(Scripted):
    def __init__(self, folder, silent=None, films=FILMS, spoil=None, demands=None):
        def answer(name, request):
            return Update(Weights(LAYOUT.digest, trained(name)), by_stage(*films[name]), 1.0)

        super().__init__(
            MODEL, {name: by_stage(*each) for name, each in films.items()}, answer, folder, silent, demands
        )
        self.spoil, self.masked = spoil or (None, None), {}

    def reply(self, name, request):
        reply = super().reply(name, request)
        if isinstance(reply, Masked):
            self.masked[name] = reply
            if name == self.spoil[0]:
                getattr(reply, self.spoil[1])[5:6] += 1
        return reply

    def total(self, request=TRAIN):
        return self.federation(request.plan.secure).sum(request, self.weights)


def some(names):
    return {name: FILMS[name] for name in names}


@pytest.mark.parametrize("leaver", "ac")
@pytest.mark.parametrize("phase", [None, StartSum, KeyShare, Mask, Unmask])
def test_the_secure_sum_is_the_plain_one_whenever_a_site_drops(tmp_path, phase, leaver):
    grid = Members(tmp_path, {leaver: phase})
    total = grid.total()
    assert total.sites == [name for name in "abcd" if name != leaver or phase in (None, Unmask)]
    for stage, part in enumerate(LAYOUT.stages):
        films = [FILMS[name][stage] for name in total.sites]
        plain = np.average([trained(name)[part].astype(float) for name in total.sites], 0, films)
        gap = np.abs(START[part] + total.vector[part] / total.total_weights[stage - 2] - plain)
        # Parameters travel in 24 bits: half a step of 2^-21 a site, and twice that once half the weight has left.
        assert gap[~LAYOUT.is_parameter[part]].max() < 1e-8 and gap.max() < 2e-6
        assert np.allclose(mean_from_sum(START, total, LAYOUT)[part], plain, rtol=1e-6, atol=2e-6)
    assert abs(np.unpackbits(grid.masked["b"].narrow).mean() - 0.5) < 0.002
    assert abs(np.unpackbits(grid.masked["b"].wide.view("u1")).mean() - 0.5) < 0.01


def test_too_few_survivors_start_again_and_never_fall_back(tmp_path):
    assert Members(tmp_path, {"a": Mask, "b": Mask}).total().sites == list("abcd")
    with pytest.raises(Failure, match="needs 2 for secure aggregation"):
        Members(tmp_path, films=some("a")).total()


def test_the_sum_starts_again_when_nearly_all_its_weight_drops_out(tmp_path):
    films = {"a": (10**6, 9), "b": (9, 9), "c": (9, 9), "d": (9, 9)}
    assert Members(tmp_path, {"a": Mask}, films).total().sites == list("abcd")


def test_a_round_is_unmasked_for_one_set_of_members_even_after_restarts(tmp_path):
    assert isinstance(Members(tmp_path).total(), Sum)
    assert isinstance(Members(tmp_path).total(), Sum)
    assert Members(tmp_path, films=some("abc")).total().cause is Cause.SUMMED_BEFORE
    assert Members(tmp_path, {"d": Mask}).total().cause is Cause.SUMMED_BEFORE
    assert Members(tmp_path, films=some("abc")).total(dataclasses.replace(TRAIN, retry=1)).sites == list("abc")


def test_a_site_never_unmasks_a_minority_or_itself_alone(tmp_path):
    grid = Members(tmp_path, {"a": Unmask})
    grid.total()
    with pytest.raises(Refuse):
        grid.sums["a"].unmask(Unmask(SECURE, "", (0, 1)))
    pair = Members(tmp_path / "pair", {"a": Unmask}, some("ab"))
    pair.federation(secure=True).sum(TRAIN, "ab", quorum=False)
    part = grid.sums["a"].summand
    fresh = SecureSum(StartSum(SECURE, "", TRAIN), part, FORM, tmp_path / "new", 1)
    with pytest.raises(Refuse):
        pair.sums["a"].unmask(Unmask(SECURE, "", (0,)))
    with pytest.raises(Refuse):
        fresh.share(KeyShare(SECURE, "", ("a",), fresh.keys().keys[None], part.part_weights[None], (1,)))


def test_the_sum_of_two_sites_is_masked(tmp_path):
    grid = Members(tmp_path, films=some("ad"))
    mean = np.average([trained(name) for name in "ad"], 0, [FILMS[name][0] for name in "ad"])[LAYOUT.stages[0]]
    assert np.allclose(mean_from_sum(START, grid.total(), LAYOUT)[LAYOUT.stages[0]], mean, rtol=1e-6, atol=2e-6)
    assert abs(np.unpackbits(grid.masked["a"].narrow).mean() - 0.5) < 0.002


@pytest.mark.parametrize(
    ("contributors", "demands", "seen"),
    [
        ("c", {}, False),
        ("c", {"a": 1, "b": 1}, False),
        ("c", {"c": 1}, True),
        ("bc", {}, True),
        ("bc", {"a": 3}, True),
        ("bc", {"b": 3, "c": 1}, False),
        ("abc", {"b": 3}, True),
    ],
)
def test_a_part_is_withheld_if_it_has_fewer_contributors_than_one_demands(tmp_path, contributors, demands, seen):
    films = {name: (10, 10 * (name in contributors)) for name in "abc"}
    total = Members(tmp_path, films=films, demands=demands).total()
    assert [bool(total.vector[part].any()) for part in LAYOUT.stages] == [True, seen]
    assert (total.withheld.tolist(), bool(total.total_weights[-1])) == (list(by_stage(False, not seen)), seen)


@pytest.mark.parametrize("demanded", [2, 3])
def test_a_site_itself_refuses_to_unmask_a_part_that_drop_outs_have_exposed(tmp_path, demanded):
    films, demands = {"a": (10, 10), "b": (10, 10 * (demanded == 3)), "c": (10, 10), "d": (10, 0)}, {"a": demanded}
    grid = Members(tmp_path / "honest", {"c": Mask}, films, demands=demands)
    assert grid.total().sites == list("abcd")  # the coordinator starts again rather than ask

    grid = Members(tmp_path / "curious", {"a": Unmask}, films, demands=demands)
    grid.total()
    (tmp_path / "curious/a/sums/Train-1.json").unlink(missing_ok=True)
    with pytest.raises(Refuse) as caught:
        grid.sums["a"].unmask(Unmask(SECURE, "", (0, 1, 3)))
    assert caught.value.code is Code.BAD_REQUEST


def test_the_coordinator_cannot_invent_contributors(tmp_path):
    """It tells `c` that the others contribute to the second stage too, and tells them the truth."""

    class Lying(Members):
        def reply(self, name, request):
            if name == "c" and isinstance(request, KeyShare):
                request = dataclasses.replace(request, part_weights=request.part_weights[[2, 2, 2]])
            return super().reply(name, request)

    grid = Lying(tmp_path, films={"a": (10, 0), "b": (10, 0), "c": (10, 10)})
    assert grid.federation(secure=True).sum(TRAIN, "abc", quorum=False).cause is Cause.TOO_FEW
    assert grid.masked == {}


@pytest.mark.parametrize("section", ["wide", "narrow"])
def test_a_spoilt_sum_is_not_used(tmp_path, section):
    assert Members(tmp_path, spoil=("b", section)).total().cause is Cause.FAILED_CHECKS


@pytest.mark.parametrize(("kind", "value"), [("is_variance", 1e12), ("is_parameter", 4), ("is_parameter", np.nan)])
def test_values_are_never_clipped(kind, value):
    vector = np.where(getattr(LAYOUT, kind), START + np.float32(value), START)
    with pytest.raises(OutOfRange):
        check_range(summand(TRAIN, Update(Weights(LAYOUT.digest, vector), by_stage(10, 5), 1.0), LAYOUT), FORM)


@pytest.mark.parametrize("hierarchy", ["flat", "hierarchical"])
def test_sites_with_under_five_patients_on_a_side_do_not_hide_a_third(tmp_path, capsys, hierarchy):
    few = PhantomSite((10, 10, 6))  # four training patients with COVID-19
    data = write_federation(tmp_path / "data", {"a": few, "b": few, "c": PhantomSite((10, 10, 10))})
    words = [*TINY, "rounds=1", "secure_aggregation=true", f"hierarchy={hierarchy}"]
    run = simulate(tmp_path / "run", *words, data=data)
    assert [rounds(run)[0]["contributors"][answer] for answer in ("sick", "covid-19")] == [["a", "b", "c"], []]
    assert "pneumonia against covid-19: cannot be learnt, since only c has enough" in capsys.readouterr().err

    (data / "c/site.yaml").write_text("policy: {allow_unhidden_parts: true}")
    allowed = simulate(tmp_path / "allowed", *words, data=data)
    assert rounds(allowed)[0]["contributors"]["covid-19"] == ["c"]
    assert "its policy lets the coordinator see that update" in (allowed / "model/MODEL_CARD.md").read_text()


def test_a_site_sends_no_open_update_in_a_secure_run(sites, tmp_path):
    with pytest.raises(Refuse) as caught:
        Visit(sites / "east", "secure_aggregation=true", state=tmp_path).train()
    assert caught.value.code is Code.BAD_REQUEST


def test_the_median_is_refused_at_the_start(deployed):
    deployed.invite("east", "north", "west")
    done = command("flwr-server", "run", deployed.folder.path, f"out={deployed.out}", "strategy=median", status=2)
    assert "secure_aggregation=false" in done.stderr


def test_a_private_deployment_killed_and_resumed_then_refused(deployed, tmp_path):
    deployed.invite("east", "north", "west")
    # As they are, the sites have too few test patients to report on through the noise.
    deployed.sites = shutil.copytree(deployed.sites, tmp_path / "sites")
    for site in deployed.sites.iterdir():
        (site / "site.yaml").write_text("policy: {min_patients: 1}")
        (site / "labels.csv").write_text((site / "labels.csv").read_text().replace(",val", ",test"))
    limited = deployed.sites / "north"
    (limited / "site.yaml").write_text(
        "policy: {min_patients: 1, epsilon_limit: 11, ledger: ../../account.json, require_secure_aggregation: true}"
    )
    command("flwr-client", "ledger", "--site", limited, "--create", "--state", tmp_path / "north.state")
    clients = [deployed.client("east"), deployed.client("west"), deployed.client("north", site=limited)]
    words = ["privacy=dp", "privacy.epsilon=10", "recipe.within_site=false", "rounds=4", "privacy.steps=2"]
    words.append("secure_aggregation=true")
    server = deployed.server(*words)
    wait_until(lambda: rounds(deployed.out))
    sent = len(deployed.audit("north"))
    wait_until(lambda: len(deployed.audit("north")) > sent + 9)
    for process in (server, clients[-1]):
        process.kill()
    north = deployed.client("north", site=limited)
    assert deployed.server(*words).wait(180) == 0
    account = json.loads(command("flwr-client", "ledger", "--site", limited, "--json").stdout)
    assert 9.9 < account["epsilon"] == metrics(deployed.out)["privacy"]["epsilon"]["north"] <= 10

    deployed.out = tmp_path / "second"
    deployed.server(*words)
    deployed.wait_for_log("server", "north is left out: this run would take it past its lifetime privacy limit")
    (tmp_path / "account.json").unlink()
    assert north.wait(60) == 2
    assert "backup" in deployed.log("north")


def test_halved_changes_are_half_the_size_and_statistics_stay_whole(sites, tmp_path):
    visit = Visit(sites / "north", "recipe=fedavg", state=tmp_path)
    layout, request = visit.layout, visit.training()
    halved = layout.pack(visit.weights.vector, halve=True)
    start = layout.unpack(halved)
    whole, half = (
        visit.answer(dataclasses.replace(request, weights=each)) for each in (Weights(layout.digest, start), halved)
    )
    assert len(wire.to_bytes(half)) < 0.52 * len(wire.to_bytes(whole))
    assert np.array_equal(half.weights.vector, whole.weights.vector[~layout.is_parameter])
    assert np.abs(layout.unpack(half.weights, start) - whole.weights.vector).max() < 3e-6


def test_halving_gives_one_model_in_open_and_secure_sums(teachers, teachers_run, tmp_path):
    words = [*THREE_ROUNDS, "wire_bits=16"]
    one, other = (
        simulate(tmp_path / each, *words, f"secure_aggregation={each}", data=teachers) for each in ("true", "false")
    )
    assert np.array_equal(weights(one), weights(other))
    assert rounds(one)[-1]["train_loss"] == pytest.approx(rounds(teachers_run)[-1]["train_loss"], abs=0.05)


@pytest.mark.parametrize("secure", [True, False])
def test_no_update_is_held_for_a_slower_site(tmp_path, secure):
    class FirstIsSlowest(Scripted):
        """Hands over one reply at a time, last name first, and notes how many replies the server still holds."""

        def pull_messages(self, message_ids):
            held.append(sum(type(each) in (Update, Masked) for each in gc.get_objects()))
            return [self.replies.pop()]

    held, request, members = [], dataclasses.replace(TRAIN, plan=plan_for(MODEL, secure)), Members(tmp_path)
    grid = FirstIsSlowest(MODEL, members.weights, members.answer, tmp_path)
    assert grid.federation(secure).sum(request, FILMS).sites == list("abcd")
    assert max(held) - held[0] == 1
