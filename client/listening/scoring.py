"""From a film that waits to its results, by the steps of `predict`."""

import logging
import threading
from contextlib import suppress
from datetime import date
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import Dataset

from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.hospital import Hospital
from cxrfed.client.images.decode import read_film
from cxrfed.client.images.derived import DERIVED
from cxrfed.client.images.dicom import open_dicom
from cxrfed.client.images.examination import picture_digest
from cxrfed.client.images.film import OPTED_OUT, Header, Skipped
from cxrfed.client.inference.heatmaps import flagged, grad_cam, has_feature_map, heatmap, strength
from cxrfed.client.inference.in_use import model_in_use
from cxrfed.client.inference.loading import open_model
from cxrfed.client.inference.monitor import model_key
from cxrfed.client.inference.predict import examine, model_identity
from cxrfed.client.inference.shift import looks_of
from cxrfed.client.labels.dates import read_date
from cxrfed.client.listening import documents, legend
from cxrfed.client.listening.intake import Intake
from cxrfed.client.listening.result import FLAGGED, Result
from cxrfed.client.pacs.archive import NotServed
from cxrfed.client.pacs.fetching import keep_as_pulled
from cxrfed.client.patients.spool import Recipient, SpooledScore, Waiting
from cxrfed.client.scoring.scores import judge
from cxrfed.common.models.predictor import SavedModel

log = logging.getLogger(__name__)


class Scorer:
    """Several threads may each score a film."""

    def __init__(self, hospital: Hospital, site_file: SiteFile, intake: Intake, device: str, *, notifies: bool) -> None:
        self._hospital, self._site_file, self._intake = hospital, site_file, intake
        self._device, self._notifies = device, notifies
        self._loaded: tuple[Path, SavedModel, bool] | None = None
        self._network = threading.Lock()  # Grad-CAM hooks into it, and would catch another thread's maps
        self._keeping = threading.Lock()

    def model(self) -> tuple[SavedModel, bool]:
        """The one in use now, and whether it can have heatmaps."""
        folder = model_in_use(self._hospital)
        with self._network:
            if not self._loaded or self._loaded[0] != folder:
                model = open_model(folder, self._device)
                self._loaded = folder, model, has_feature_map(model)
                log.info(
                    "Scoring with the model {model}, SHA-256 {model_sha256:.12}.".format(**model_identity(model.record))
                )
            return self._loaded[1:]

    def score(self, film: Waiting) -> None:
        """Killed at any point, it can start again, since only its last step counts."""
        intake, spool = self._intake, self._intake.spool
        if intake.erase_if_opted_out(film.patient):
            intake.pass_over(OPTED_OUT)
            return
        with film.file.open("rb") as file:
            header, grey = read_film(film.file)
            if not isinstance(grey, Skipped) and spool.has_called_original(film.patient, header):
                grey = Skipped(DERIVED)
            if isinstance(grey, Skipped):
                spool.settle(film, called=False)
                intake.pass_over(str(grey))
                return
            if isinstance(grey, Image.Image):
                result, pictures, score = self._judge(header, grey)
            else:
                result, pictures, score = Result.not_scored(self.model()[0].record, str(grey)), [], None
            dataset = open_dicom(file)
            results = self._results(result, pictures, dataset)
            if pacs := self._site_file.pacs:
                with self._keeping, suppress(NotServed):  # a pull does not keep a film without its pixels either
                    keep_as_pulled(dataset, self._hospital.store.pulled, pacs)
        if intake.erase_if_opted_out(film.patient):  # meanwhile, and the film may have been kept since that erasure
            intake.pass_over(OPTED_OUT)
            return
        spool.settle(film, results, score, called=bool(result.prediction))
        intake.progress.count(result.call)

    def _judge(self, header: Header, grey: Image.Image) -> tuple[Result, list[Image.Image], SpooledScore | None]:
        model, has_heatmaps = self.model()
        pixels, warning = examine(model, header, grey, judge_pictures=self._site_file.judge_pictures)
        if not warning:
            with self._network:
                (scores,), (warning,) = judge(model, np.stack([pixels]))
        if warning:
            return Result.not_scored(model.record, f"is {warning}"), [], None
        chosen = model.decide(scores[None])[0]
        called = flagged(model.calls, chosen) if self._site_file.results else []
        evidence: list[np.ndarray | None] = [None] * len(called)
        if called and has_heatmaps:
            with self._network:
                evidence = list(grad_cam(model, pixels, model.calls.covers[called]))
        small = legend.reduced(grey) if called else grey
        pictures = [_captioned(model, small, scores, index, own) for index, own in zip(called, evidence)]
        score = None if self._site_file.pacs else _for_monitor(model, header, grey, pixels, scores)
        return Result.of(model, scores, chosen), pictures, score

    def _results(self, result: Result, pictures: list[Image.Image], film: Dataset) -> list[tuple[Recipient, bytes]]:
        results: list[tuple[Recipient, bytes]] = []
        if self._site_file.results:
            files = [documents.report(result, film, self._hospital.id), *documents.captures(pictures, film)]
            results += [("viewer", each) for each in files]
        if self._notifies and result.call == FLAGGED:
            results.append(("notify", result.notice(film)))
        return results


def _captioned(
    model: SavedModel, grey: Image.Image, scores: np.ndarray, called: int, evidence: np.ndarray | None
) -> Image.Image:
    task, classes = model.spec.task, model.calls.covers[called]
    figures = [
        f"{name}: probability {np.exp(scores[side]).sum():.3f}, cut-off {model.record.thresholds[name]:.3f}."
        for name, side in zip(task.answers, task.sides)
        if name in model.record.thresholds and side[classes].all()
    ]
    picture = heatmap(model, grey, evidence, strength(model, scores, classes), is_called=True)
    said = " ".join(figures) or f"Probability {np.exp(scores[classes]).sum():.3f}."
    return legend.with_legend(picture, model.record, model.calls.names[called], said)


def _for_monitor(
    model: SavedModel, header: Header, grey: Image.Image, pixels: np.ndarray, scores: np.ndarray
) -> SpooledScore:
    day = read_date(header.study_date, "ymd")
    return SpooledScore(
        model=model_key(model.record),
        picture=picture_digest(grey).hex(),
        day=(day or date.today()).isoformat(),
        is_study_date=bool(day),
        scanner=header.scanner,
        scores=scores.tolist(),
        looks=looks_of(pixels[None], [grey.size])[0].tolist(),
    )
