"""The end of a run: calibrating the best round's model, testing it, and writing it with its report."""

from cxrfed.common.models.folder import save_model
from cxrfed.common.models.vector import load_vector
from cxrfed.common.protocol.messages import Evaluate, Weights
from cxrfed.common.storage import write_whole
from cxrfed.server.federation.federation import Federation
from cxrfed.server.jobs.calibration import Calibrator
from cxrfed.server.jobs.checkpoint import Checkpoint
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.report.model_metadata import model_metadata
from cxrfed.server.report.results import final_test
from cxrfed.server.report.run_report import render_run


def conclude(federation: Federation, folder: RunFolder, checkpoint: Checkpoint, synthetic: bool) -> None:
    settings, best = folder.settings, Weights(federation.layout.digest, checkpoint.arrays["best"])
    federation.progress.begin("setting the threshold")
    absent = federation.gather()
    calibrator = Calibrator(settings, best, federation, checkpoint.history)
    decision = calibrator.settle()
    federation.progress.begin("testing")
    request = Evaluate(federation.plan, best, "test", decision=decision)
    results = final_test(settings, request, federation, checkpoint.history, synthetic, absent, calibrator.notes)
    load_vector(federation.model, best.vector)
    save_model(federation.model, folder.model, model_metadata(results))
    write_whole(folder.report, render_run(results))
    folder.finish(results.metrics)
