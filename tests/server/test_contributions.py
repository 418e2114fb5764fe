from cxrfed.common.config.settings import ModelSpec
from cxrfed.common.models.card import render_card
from cxrfed.common.records.metadata import Contribution, ModelMetadata, Provenance
from cxrfed.common.records.metadata import Tested as Row
from cxrfed.server.jobs.checkpoint import Event, RunHistory
from cxrfed.server.jobs.contributions import contributions


def test_the_card_says_who_is_in_the_kept_round_and_who_left():
    sites = [["a", "b", "gone"], ["a", "gone"], ["a", "b"], ["a", "b", "late"]]
    missed = [{}, {"b": "it is not connected"}, {}, {}]
    lines = [{"round": number, "sites": each, "missed": missed[number - 1]} for number, each in enumerate(sites, 1)]
    found = contributions(RunHistory(rounds=lines, kept_round=3, withdrawals=[Event(2, "it was revoked", "gone")]))
    assert found == {
        "a": Contribution("1–4", "", True, ""),
        "b": Contribution("1, 3–4", "2", True, ""),
        "gone": Contribution("1–2", "", True, "it was revoked after round 2"),
        "late": Contribution("4", "", False, ""),
    }
    rows = (Row("all sites", 0, {}),)
    run = Provenance("default", 4, 3, 0, True, True, "f1", {}, rows, (), None, {}, (), "9.9", contributions=found)
    card = render_card(ModelSpec("efficientnet_b0"), ModelMetadata(provenance=run))
    assert "| gone | 1–2 | – | yes | it was revoked after round 2 |\n| late | 4 | – | no |  |" in card
    assert "cxrfed 9.9" in card
