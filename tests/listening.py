"""A site that listens, a device that sends it films, and a viewer that counts what it gets. All on loopback."""

import ctypes
import json
import subprocess
from contextlib import contextmanager

from pynetdicom import AE, AllStoragePresentationContexts, evt

from cxrfed.client.hospital import Hospital
from cxrfed.client.inference.in_use import ModelsInUse
from cxrfed.client.state import StateFolder
from tests.orthanc import MOVE_PORT, enter

LISTEN = {"port": MOVE_PORT, "aet": "CXRFED", "bind": "127.0.0.1", "from": ["127.0.0.1"]}
VIEWER = {"host": "127.0.0.1", "port": 4343, "aet": "VIEWER", "our_aet": "CXRFED", "timeout": 30}
_CLONE_NEWNS = 0x20000


def listening_site(folder, model, **keys):
    """Its state folder is beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "site.yaml").write_text(json.dumps({"listen": LISTEN} | keys))
    hospital = Hospital(StateFolder(folder.with_name("state")), folder)
    if model:
        ModelsInUse(hospital).switch_to(model)
    return hospital


def send(*datasets, called="CXRFED", source="127.0.0.1"):
    """The status of each, or None where there was no answer."""
    entity = AE("DEVICE")
    for kind, syntax in {(each.SOPClassUID, each.file_meta.TransferSyntaxUID) for each in datasets}:
        entity.add_requested_context(kind, syntax)
    association = entity.associate("127.0.0.1", MOVE_PORT, ae_title=called, bind_address=(source, 0))
    found = [association.send_c_store(each).get("Status") if association.is_established else None for each in datasets]
    association.release()
    return found


@contextmanager
def viewer(answer=lambda dataset: 0, classes=None):
    """Yields the list of all that it has taken, repeats included."""
    taken, entity = [], AE(VIEWER["aet"])
    for kind in classes or [context.abstract_syntax for context in AllStoragePresentationContexts]:
        entity.add_supported_context(kind, "1.2.840.10008.1.2")

    def store(event):
        if not (status := answer(event.dataset)):
            taken.append(event.dataset)
        return status

    entity.start_server((VIEWER["host"], VIEWER["port"]), block=False, evt_handlers=[(evt.EVT_C_STORE, store)])
    try:
        yield taken
    finally:
        entity.shutdown()


def prepare(namespace, fault=None, small_disk=None):
    """For `Forked`. The small disk is mounted for that process alone, and goes with it."""
    from cxrfed.client.listening import service

    enter(namespace)
    service.FIRST_WAIT = 0.01
    if small_disk:
        assert not ctypes.CDLL(None).unshare(_CLONE_NEWNS)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=34m", "tmpfs", small_disk], check=True)
    if fault:
        fault()


def items(document):
    """By concept, the values in each of a report's groups, by the group's name."""
    groups = {}
    for group in document.ContentSequence[-1].ContentSequence:
        found = {}
        for item in group.ContentSequence:
            value = {
                "TEXT": lambda item: item.TextValue,
                "CODE": lambda item: item.ConceptCodeSequence[0].CodeMeaning,
                "NUM": lambda item: float(item.MeasuredValueSequence[0].NumericValue),
                "IMAGE": lambda item: item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID,
                "UIDREF": lambda item: item.UID,
            }[item.ValueType](item)
            name = item.ConceptNameCodeSequence[0].CodeMeaning
            found[name] = f"{found[name]} {value}" if name in found else value
        groups[found["Tracking Identifier"]] = found
    return groups


def by_film(documents):
    """The reports, by the UID of their film. None may have two."""
    reports = [items(each) for each in documents if each.Modality == "SR"]
    found = {each["Whole film"]["Source of Measurement"]: each for each in reports}
    assert len(found) == len(reports)
    return found
