"""The end of a run: calibrating the kept round's model, testing it, and writing it with its report."""

from cxrfed.common.models.folder import save_model
from cxrfed.common.protocol.messages import Evaluate, Weights
from cxrfed.common.protocol.vector import load_vector
from cxrfed.server.federation.federation import Federation
from cxrfed.server.jobs.calibration import Calibrator
from cxrfed.server.jobs.checkpoint import Checkpoint
from cxrfed.server.jobs.final_test import KnownFilms, final_test
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.report.model_metadata import model_metadata
from cxrfed.server.report.run_report import write_run_report


def conclude(federation: Federation, folder: RunFolder, checkpoint: Checkpoint, known: KnownFilms) -> None:
    settings, history = folder.settings, checkpoint.history
    kept = Weights(federation.layout.digest, checkpoint.arrays["kept"])
    federation.progress.begin("setting the threshold")
    absent = federation.gather()
    calibrator = Calibrator(settings, kept, federation, history)
    decision = calibrator.settle()
    federation.progress.begin("testing")
    request = Evaluate(federation.plan, kept, "test", decision=decision)
    results, scores = final_test(settings, request, federation, history, known, absent, calibrator.notes)
    load_vector(federation.model, kept.vector)
    save_model(federation.model, folder.model, model_metadata(results, settings, decision))
    write_run_report(folder.path, results, settings, history.rounds, scores)
    folder.finish(results)
