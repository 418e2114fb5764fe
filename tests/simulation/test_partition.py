import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from cxrfed.common.config.settings import Simulation
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.simulation.finding import find_sites
from cxrfed.simulation.phantoms import PhantomSite, write_site
from tests.support import SHARED, TINY, metrics, needs_shared, simulate


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two films a patient."""
    site = write_site(tmp_path_factory.mktemp("partition") / "all", PhantomSite((60, 60, 60)))
    rows = list(csv.DictReader((site / "labels.csv").open()))
    lines = [
        f"{row['file']},{row['label']},{n // 2},{['St. Anne/East', '../up', ''][n // 2 % 3]}"
        for n, row in enumerate(rows)
    ]
    (site / "labels.csv").write_text("\n".join(["file,label,patient_id,Hôpital (name)", *lines]))
    return site


def dealt(data, *words):
    settings = parse_settings(Simulation, [*TINY, f"data={data}", *words])
    held = {
        site.name: site.read_films(settings, settings.spec).splits.values() for site in find_sites(settings, Problems())
    }
    assert sorted(number for splits in held.values() for films in splits for number in films.ids) == list(range(1, 181))
    assert all(len(films) == 2 * films.patient_count for splits in held.values() for films in splits)
    return {
        name: sum(np.bincount(films.labels[:, 0], minlength=3) for films in splits) for name, splits in held.items()
    }


def test_even_shares(data):
    assert [counts.tolist() for counts in dealt(data, "partition=even", "partition.sites=5").values()] == [[12] * 3] * 5


def test_dirichlet_skews_labels_by_alpha(data):
    def largest_share(alpha):
        return np.max(list(dealt(data, "partition=dirichlet", f"partition.alpha={alpha}").values()), axis=0).mean() / 60

    assert largest_share(1000) < 0.35 < 0.75 < largest_share(0.05)


def test_a_column_names_the_sites(data, tmp_path):
    words = ["partition=column", "partition.column=Hôpital (name)"]
    assert {name: counts.sum() for name, counts in dealt(data, *words).items()} == {
        "St. Anne/East": 60,
        "../up": 60,
        "(blank)": 60,
    }
    run = simulate(
        tmp_path / "run", *TINY, *words, "rounds=2", "recipe.keep_optimizer=true", "secure_aggregation=true", data=data
    )
    assert len(metrics(run)["test"]["sites"]) == 3
    with pytest.raises(InputError, match="no column 'ward'"):
        dealt(data, "partition=column", "partition.column=ward")


def found(data, *words):
    return [site.name for site in find_sites(parse_settings(Simulation, [*TINY, f"data={data}", *words]), Problems())]


def test_data_may_be_one_site_with_a_sheet_of_any_name(tmp_path):
    site = write_site(tmp_path / "data/alone", PhantomSite((2, 2, 2)))
    (site / "labels.csv").rename(site / "metadata.csv")
    assert found(site) == ["alone"]
    shutil.copy(site / "metadata.csv", site.parent / "all.csv")
    assert found(site.parent) == ["alone"]


@pytest.mark.parametrize(("where", "name"), [("external", "copy.png"), ("data", "resaved.jpg")])
def test_a_picture_at_two_sites_stops_a_simulation(tmp_path, where, name):
    north = write_site(tmp_path / "data/north", PhantomSite((2, 2, 2)))
    write_site(tmp_path / "external/abroad", PhantomSite((1, 1, 1)))
    (tmp_path / where / "south/normal").mkdir(parents=True)
    Image.open(north / "images/p00000.png").save(tmp_path / where / "south/normal" / name, quality=90)
    with pytest.raises(InputError, match=f"south: shares 1 pictures with .*north, such as normal/{name}"):
        found(tmp_path / "data", f"external={tmp_path / 'external'}")


@needs_shared
def test_the_field_cases_of_simulation():
    assert found(SHARED / "field-cases/sim-data-is-one-site/site") == ["site"]
    case = SHARED / "field-cases/sim-external-is-training-copy/site"
    with pytest.raises(InputError, match="elsewhere: shares 18 pictures"):
        found(case / "data", f"external={case / 'external'}")
