"""Makes hospital-0.4.0.tar.xz: a state folder of 0.4.0 with splits, blocks, pulled films and monitor rows.

Run it with the release's own code, from its checkout:  PYTHONPATH=$PWD python PATH/TO/make_hospital_0_4_0.py
"""

import contextlib
import json
import lzma
import tarfile
import tempfile
from pathlib import Path

from cxrfed.client.pacs.store import PulledFilms, StudyRecord, number_key, patient_folder
from cxrfed.client.site_context import SiteFolder
from cxrfed.client.training.groups import count_patients

from cxrfed.client.state import State, site_key
from cxrfed.common.config.settings import ModelSpec, Preprocessing
from tests.client.fitted import fitted_model, phantom
from tests.dicoms import write_dicom
from tests.support import command

SPEC = ModelSpec("test_efficientnet", preprocessing=Preprocessing(32))
LABELS = ("normal", "pneumonia")


def write_export(numbers, splits):
    for n in numbers:
        write_dicom(
            Path(f"export/{n}.dcm"), phantom(n, n % 2)[::2, ::2], PatientID=f"H{7000 + n}", StudyDate="20260105"
        )
    rows = "".join(f"{n}.dcm,{LABELS[n % 2]},{splits[n % len(splits)]}\n" for n in range(numbers[-1] + 1))
    Path("export/labels.csv").write_text(f"file,label,split\n{rows}")


def write_pulled(state):
    Path("ward").mkdir()
    Path("ward/site.yaml").write_text("pacs: {url: 'https://pacs.example.org/dicom-web'}")
    Path("ward/labels.csv").write_text("accession,label\n" + "".join(f"A{n},{LABELS[n % 2]}\n" for n in range(4)))
    store = PulledFilms(state, Path("ward"))
    store.begin_pull()
    for n in range(4):
        tags = {"PatientID": f"H{7100 + n}", "AccessionNumber": f"A{n}", "StudyInstanceUID": f"1.{n}"}
        study = StudyRecord(f"1.{n}", patient_folder(tags["PatientID"]), "pacs", "", {f"1.{n}.1": ""})
        store.save_film(
            study, f"1.{n}.1", write_dicom(Path("film"), phantom(100 + n, n % 2)[::2, ::2], **tags).read_bytes()
        )
        store.note_study(study, number_key(f"A{n}"))
    store.end_pull(0)
    Path("film").unlink()


def make():
    state, said = State("state"), {}
    fitted_model(Path("model"))
    write_export(range(36), ["train", "train", "test"])
    Path("export/site.yaml").write_text("opt_out: out.csv")
    Path("export/out.csv").write_text("MRN\nH9999\n")
    context = SiteFolder(Path("export"), state)
    context.films(SPEC)
    context.note_training("20260101-000000-00000000")
    # Without the record, these would move every patient, and be counted although they fill no block.
    write_export(range(36, 39), ["val"])
    write_pulled(state)
    said["count"] = count_patients(context.films_to_count(SPEC.task), SPEC.task, 5).patients
    for site in ("export", "ward"):
        for name, words in (("monitor", ["model"]), ("check", [])):
            found = json.loads(command("flwr-client", name, *words, site, "--state", "state", "--json").stdout)
            said[f"{name} {site}"] = {
                key: found[key] for key in ("films", "findings", "usable", "splits") if key in found
            }
    said["keys"] = {site: site_key(Path(site)) for site in ("export", "ward")}
    Path("said.json").write_text(json.dumps(said))
    for page in Path("state/reports").iterdir():
        page.unlink()


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("hospital-0.4.0.tar.xz")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, contextlib.chdir(scratch):
        make()
        with lzma.open(archive, "wb") as packed, tarfile.open(fileobj=packed, mode="w") as tar:
            for path in sorted(Path().iterdir()):
                tar.add(path, filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False))
