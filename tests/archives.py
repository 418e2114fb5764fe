"""Small archives on loopback, over DICOMweb and DIMSE, to which a test gives the faults of real ones."""

import json
import threading
from contextlib import contextmanager
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

from pydicom import Dataset, FileMetaDataset, uid
from pydicom.datadict import keyword_for_tag
from pynetdicom import AE, evt, sop_class

from cxrfed.client.pacs.archive import UNIQUE_KEYS

LEVELS = {"studies": "STUDY", "series": "SERIES", "instances": "IMAGE"}
STUDY_TAGS = ("StudyInstanceUID", "PatientID", "AccessionNumber", "StudyDate", "StudyTime")
SERIES_TAGS = ("StudyInstanceUID", "SeriesInstanceUID", "Modality", "BodyPartExamined")
TAGS = {"STUDY": STUDY_TAGS, "SERIES": SERIES_TAGS, "IMAGE": (*UNIQUE_KEYS.values(), "SOPClassUID", "ViewPosition")}


def note(about, code, series=9):
    """A key object selection with this title, in the study of the film that it selects."""
    dataset, title, item, reference = Dataset(), Dataset(), Dataset(), Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.update({keyword: about.get(keyword) for keyword in STUDY_TAGS})
    dataset.SOPClassUID, dataset.Modality = uid.KeyObjectSelectionDocumentStorage, "KO"
    dataset.SeriesInstanceUID = f"{about.StudyInstanceUID}.{series}"
    dataset.SOPInstanceUID = f"{dataset.SeriesInstanceUID}.1"
    title.CodeValue, title.CodingSchemeDesignator = code, "DCM"
    reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID = about.SOPClassUID, about.SOPInstanceUID
    item.ValueType, item.ReferencedSOPSequence = "IMAGE", [reference]
    dataset.ConceptNameCodeSequence, dataset.ContentSequence = [title], [item]
    return dataset


def _fits(dataset, keyword, key):
    value = dataset.get(keyword, "")
    if keyword in ("StudyDate", "StudyTime") and "-" in key:
        first, last = key.split("-")
        return first <= value <= (last or value)
    return any(fnmatchcase(value, each) for each in key.split(","))


def matching(datasets, keys):
    return [dataset for dataset in datasets if all(_fits(dataset, *key) for key in keys.items())]


def rows(datasets, level, keys, row_for=None):
    """`row_for` is the level of which each member gets a row, with counts and modalities of its own."""
    groups = {}
    for dataset in matching(datasets, keys):
        groups.setdefault(dataset.get(UNIQUE_KEYS[row_for or level]), []).append(dataset)
    for group in groups.values():
        row = Dataset()
        row.update({keyword: group[0].get(keyword, "") for keyword in TAGS[level]})
        if level == "STUDY":
            row.ModalitiesInStudy = sorted({dataset.Modality for dataset in group})
            row.NumberOfStudyRelatedSeries = len({dataset.SeriesInstanceUID for dataset in group})
            row.NumberOfStudyRelatedInstances = len(group)
        elif level == "SERIES":
            row.NumberOfSeriesRelatedInstances = len(group)
        yield row


@contextmanager
def web_archive(datasets, refuses=lambda request: 0, row_for=None, page=100, offsets=True, ignores=(), empty=204):
    """Yields the `pacs:` keys and the requests so far. `refuses` gives the HTTP status for a request, or nothing."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            parts, query = url.path.split("/")[1:], parse_qs(url.query)
            level = LEVELS[parts[-1]] if len(parts) % 2 else None
            requests.append(request := SimpleNamespace(level=level, query=query, accept=self.headers["Accept"]))
            request.keys = keys = dict(zip(UNIQUE_KEYS.values(), parts[1::2]))
            if status := refuses(request):
                return self.answer(status)
            if not level:
                return self.retrieve(matching(datasets, keys), request.accept)
            keys |= {key: values[0] for key, values in query.items() if key[0].isupper() and key not in ignores}
            start = int(query.get("offset", [0])[0]) if offsets else 0
            found = list(rows(datasets, level, keys, (row_for or {}).get(level)))[start : start + page]
            body = json.dumps([row.to_json_dict() for row in found]).encode()
            self.answer(200, "application/dicom+json", body) if found else self.answer(empty)

        def retrieve(self, found, accept):
            body = BytesIO()
            if not accept.startswith("multipart"):
                found[0].save_as(body, enforce_file_format=True)
                return self.answer(200, "application/dicom", body.getvalue())
            for dataset in found:
                dataset.save_as(file := BytesIO(), enforce_file_format=True)
                body.write(b"--edge\r\nContent-Type: application/dicom\r\n\r\n" + file.getvalue() + b"\r\n")
            self.answer(
                200, 'multipart/related; type="application/dicom"; boundary=edge', body.getvalue() + b"--edge--"
            )

        def answer(self, status, kind="text/plain", body=b""):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield {"url": f"http://127.0.0.1:{server.server_port}", "retries": 0}, requests
        finally:
            server.shutdown()


@contextmanager
def dimse_archive(datasets, image_find=None, last_reply=None, sends=None):
    """Answers an image-level C-FIND by `image_find`. A C-GET sends `sends` films, and ends with `last_reply`."""

    def keys_of(event):
        return {
            keyword_for_tag(element.tag): ",".join(element.value) if element.VM > 1 else str(element.value)
            for element in event.identifier
            if element.value and element.keyword != "QueryRetrieveLevel"
        }

    def find(event):
        level = event.identifier.QueryRetrieveLevel
        if level == "IMAGE" and image_find == "abort":
            event.assoc.abort()
        elif level == "IMAGE" and image_find:
            yield image_find, None
        else:
            yield from ((0xFF00, row) for row in rows(datasets, level, keys_of(event)))

    def get(event):
        send = event.assoc.dimse.send_msg

        def rewritten(message, context):
            if last_reply and type(message).__name__ == "C_GET" and message.Status != 0xFF00:
                message.Status = last_reply["Status"]
                for kind in ("Remaining", "Completed", "Failed", "Warning"):
                    setattr(message, f"NumberOf{kind}Suboperations", last_reply.get(kind))
            send(message, context)

        event.assoc.dimse.send_msg = rewritten
        found = matching(datasets, keys_of(event))[:sends]
        yield len(found)
        yield from ((0xFF00, dataset) for dataset in found)

    entity = AE("PACS")
    entity.add_supported_context(sop_class.StudyRootQueryRetrieveInformationModelFind)
    entity.add_supported_context(sop_class.StudyRootQueryRetrieveInformationModelGet)
    for kind in {dataset.SOPClassUID for dataset in datasets}:
        entity.add_supported_context(kind, uid.ExplicitVRLittleEndian, scu_role=False, scp_role=True)
    handlers = [(evt.EVT_C_FIND, find), (evt.EVT_C_GET, get)]
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
    try:
        yield {"host": "127.0.0.1", "port": server.server_address[1], "aet": "PACS", "our_aet": "CXRFED", "retries": 0}
    finally:
        entity.shutdown()
