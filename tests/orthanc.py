"""A real PACS. Orthanc listens on every interface, so it runs only in a network namespace that holds loopback alone."""

import ctypes
import json
import os
import select
import shutil
import signal
import socket
import socketserver
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path

import pydicom
import requests
from pydicom import uid

PROGRAM = shutil.which("Orthanc", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
# The namespace is ours alone, so no port is taken.
HTTP_PORT, HTTPS_PORT, DICOM_PORT, MOVE_PORT = 8042, 8443, 4242, 11112
_DIMSE = {"host": "127.0.0.1", "port": DICOM_PORT, "aet": "PACS", "our_aet": "CXRFED"}
PROTOCOLS = {
    "dicomweb": {"url": f"http://127.0.0.1:{HTTP_PORT}/dicom-web"},
    "c-get": _DIMSE,
    "c-move": _DIMSE | {"move_port": MOVE_PORT},
}
_CLONE_NEWNET, _PR_SET_PDEATHSIG = 0x40000000, 1
_CLASSES = {"DX": uid.DigitalXRayImageStorageForPresentation, "CT": uid.CTImageStorage}


class Missing(Exception):
    """This machine cannot run Orthanc safely."""


def _has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


@contextmanager
def loopback_only():
    """Moves this thread, and all threads and processes that it starts meanwhile, into a new network namespace."""
    if not PROGRAM or not PLUGIN.exists() or not shutil.which("ip"):
        raise Missing("needs Debian's orthanc, orthanc-dicomweb and iproute2")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home:
        if libc.unshare(_CLONE_NEWNET):
            raise Missing("needs a network namespace: run as root")
        try:
            if not _has_only_loopback():
                raise Missing("needs a network namespace that holds loopback alone")
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            if libc.setns(home.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot return to the first network namespace")


def namespace():
    """This thread's, for `enter` in another process."""
    return f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net"


def enter(path):
    with open(path) as file:
        assert not ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) and _has_only_loopback()


def instance(pixels, patient, day, study, series=1, number=1, **tags):
    """With what a hospital's header holds of a person. `study` is a number, and also gives the accession number."""
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(pixels, "MONOCHROME2", 8)
    dataset.SpecificCharacterSet = "ISO_IR 192"
    dataset.PatientID, dataset.PatientName, dataset.InstitutionName = patient, "Secret^Name", "Secret Hospital"
    dataset.StudyDate, dataset.StudyTime, dataset.AccessionNumber = day, f"08{study % 60:02}00", f"A{study}"
    dataset.StudyInstanceUID = f"2.25.{study}"
    dataset.SeriesInstanceUID = f"2.25.{study}.{series}"
    dataset.SOPInstanceUID = f"2.25.{study}.{series}.{number}"
    dataset.Modality, dataset.BodyPartExamined, dataset.ViewPosition = "DX", "CHEST", "PA"
    dataset.private_block(0x0011, "Secret vendor", create=True).add_new(1, "LO", "Secret note")
    dataset.update(tags)
    dataset.SOPClassUID = _CLASSES.get(dataset.Modality, uid.ComputedRadiographyImageStorage)
    return dataset


class Orthanc:
    def __init__(self, folder):
        self.folder = folder
        self.process = None
        self._settings = None
        self._rest = requests.Session()
        self._rest.trust_env = False

    def start(self, **settings):
        """Restarts it if it runs with other settings. What it stores is kept."""
        if self.process and settings == self._settings:
            return
        self.kill()
        assert _has_only_loopback()
        self._settings = settings
        config = {
            "StorageDirectory": str(self.folder / "storage"),
            "IndexDirectory": str(self.folder / "index"),
            "Plugins": [str(PLUGIN)],
            "DicomWeb": {"Enable": True},
            "HttpPort": HTTP_PORT,
            "HttpThreadsCount": 4,
            "DicomPort": DICOM_PORT,
            "DicomAet": "PACS",
            "DicomCheckCalledAet": True,
            "DicomModalities": {"cxrfed": ["CXRFED", "127.0.0.1", MOVE_PORT]},
            "SyncStorageArea": False,
            "MaximumStorageCacheSize": 0,
            "StoreMD5ForAttachments": False,
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "config.json").write_text(json.dumps(config | settings))
        log, libc = self.folder / "log", ctypes.CDLL(None)
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [PROGRAM, self.folder / "config.json"],
                stdout=file,
                stderr=file,
                env=os.environ | {"TCP_NODELAY": "1"},
                preexec_fn=lambda: libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        deadline = time.monotonic() + 120
        while "Orthanc has started" not in log.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None
        self._rest.close()

    def rest(self, method, path, **options):
        response = self._rest.request(method, f"http://127.0.0.1:{HTTP_PORT}/{path}", timeout=120, **options)
        response.raise_for_status()
        return response.json()

    def store(self, dataset):
        file = BytesIO()
        pydicom.dcmwrite(file, dataset, enforce_file_format=True)
        return self.rest("POST", "instances", data=file.getvalue())

    def send(self, *stored):
        """To this machine's AE title and port, as a PACS forwards what it gets."""
        return self.rest("POST", "modalities/cxrfed/store", json=[each["ID"] for each in stored])

    def instances(self, **query):
        found = self.rest("POST", "tools/find", json={"Level": "Instance", "Query": query})
        files = (self._rest.get(f"http://127.0.0.1:{HTTP_PORT}/instances/{each}/file", timeout=120) for each in found)
        return [pydicom.dcmread(BytesIO(file.content)) for file in files]

    def stored_file(self, stored):
        """Where an instance that `store` returned lies on Orthanc's disk."""
        wanted = self._rest.get(f"http://127.0.0.1:{HTTP_PORT}/{stored['Path'][1:]}/file", timeout=120).content
        return next(file for file in (self.folder / "storage").glob("*/*/*") if file.read_bytes() == wanted)


def https_in_front(certificate, key):
    """Debian's Orthanc 1.10 crashes on an HTTPS request, so TLS ends here. Returns the function that stops it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    def relay(connection, address, server):
        with (
            suppress(OSError),
            context.wrap_socket(connection, server_side=True) as outer,
            socket.create_connection(("127.0.0.1", HTTP_PORT)) as inner,
        ):
            while block := (source := select.select([outer, inner], [], [])[0][0]).recv(1 << 16):
                (inner if source is outer else outer).sendall(block)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", HTTPS_PORT), relay)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()

    def stop():
        server.shutdown()
        server.server_close()

    return stop


def write_site(folder, sheet, pacs, **keys):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lab.csv").write_text(sheet, encoding="utf-8")
    (folder / "site.yaml").write_text(json.dumps({"sheet": "lab.csv", "pacs": {"rate": 10_000} | pacs, **keys}))
    return folder
