"""From a job's settings to the job, or to all that stands in its way."""

from pathlib import Path

from cxrfed.common.config.settings import Deployment
from cxrfed.common.errors import InputError, Problems
from cxrfed.common.models.backbones import check_backbone
from cxrfed.common.models.folder import load_model
from cxrfed.server.jobs.base import Job
from cxrfed.server.jobs.continuation import initial_model
from cxrfed.server.jobs.count import CountJob
from cxrfed.server.jobs.evaluate import EvaluateJob
from cxrfed.server.jobs.kinds import Counting, Evaluation
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.jobs.start import fewest_contributors, wants_secure_sums
from cxrfed.server.jobs.train_job import TrainJob
from cxrfed.server.strategies.table import make_strategy
from cxrfed.server.transport.invitations import FederationFolder


def run_folder(settings: Deployment) -> RunFolder:
    return RunFolder(Path(settings.out or "."), settings, extendable=type(settings) is Deployment)


def _trainers(federation: FederationFolder, settings: Deployment) -> int:
    members = federation.register().members
    return sum(not members[name].evaluate_only for name in members.keys() & (settings.sites or members))


def _wants_secure_sums(settings: Deployment, trainers: int) -> bool:
    if not wants_secure_sums(settings, trainers):
        make_strategy(settings, secure=False)
        return False
    fewest = fewest_contributors(settings)
    if (settings.quorum or fewest) < fewest:
        raise InputError(
            f"quorum={settings.quorum}: secure aggregation hides each update in a sum of at least {fewest}. Set "
            f"quorum={fewest}, or add secure_aggregation=false to let the coordinator see each site's update."
        )
    make_strategy(settings, secure=True)
    return True


def _check_training(federation: FederationFolder, settings: Deployment, folder: RunFolder, ending: bool) -> None:
    trainers = _trainers(federation, settings)
    if trainers < (settings.quorum or 1) and not ending and (folder.extends or not folder.finished):
        raise InputError(
            f"{federation.path}: has {trainers} training sites, and the run needs {settings.quorum or 1}. "
            "Add sites with `flwr-server invite`."
        )
    if not folder.begun:
        _wants_secure_sums(settings, trainers)
    if settings.init and not folder.begun:
        initial_model(settings)


def check_out_and_model(folder: RunFolder, problems: Problems) -> None:
    with problems:
        if not folder.settings.out:
            raise InputError("out: is not set. Add out=RUN, the folder for the results, so that the run can resume.")
        folder.check_available()
    with problems:
        check_backbone(folder.settings.spec)


def check_job(
    federation: FederationFolder, settings: Deployment, problems: Problems, *, ending: bool = False
) -> RunFolder:
    """Raises with everything that is wrong, `problems` included. A job that is `ending` needs no site."""
    folder = run_folder(settings)
    check_out_and_model(folder, problems)
    with problems:
        members = federation.register().members
        if not folder.begun and (unknown := set(settings.sites or ()) - members.keys()):
            raise InputError(f"sites: {min(unknown)} is not invited. Choose from {', '.join(members) or 'none'}.")
        if type(settings) is Deployment:
            _check_training(federation, settings, folder, ending)
        elif not members:
            raise InputError(f"{federation.path}: has no sites. Add some with `flwr-server invite`.")
    with problems:
        if isinstance(settings, Evaluation):
            load_model(Path(settings.init or "."))
    problems.raise_any()
    return folder


def make_job(federation: FederationFolder, settings: Deployment, folder: RunFolder) -> Job:
    if isinstance(settings, Counting):
        return CountJob.of(folder)
    if isinstance(settings, Evaluation):
        return EvaluateJob.of(folder, settings.deadline)
    return TrainJob.of(
        folder, secure=not folder.begun and _wants_secure_sums(settings, _trainers(federation, settings))
    )
