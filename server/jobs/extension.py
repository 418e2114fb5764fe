"""More rounds for a finished run. Its results stay whole, in place and in a copy, until the new ones are."""

import logging
from pathlib import Path

from cxrfed.common.fields import SPLITS
from cxrfed.common.models.network import Classifier
from cxrfed.common.protocol.messages import Description
from cxrfed.common.protocol.vector import to_vector
from cxrfed.common.storage import whole_folder, write_whole
from cxrfed.server.jobs.checkpoint import Checkpoint, RunHistory, read_checkpoint, write_checkpoint
from cxrfed.server.jobs.migrations import leave_out_frozen, upgrade_round
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.report.rounds_file import read_rounds

log = logging.getLogger(__name__)


def _copy_of(folder: RunFolder, rounds: int) -> Path:
    return folder.path / "earlier" / f"rounds-{rounds}"


def keep_state(folder: RunFolder, checkpoint: Checkpoint) -> None:
    """What an extension goes on from. The kept round's weights are in the model folder."""
    if folder.extendable and not folder.settings.privacy.on:
        arrays = {name: array for name, array in checkpoint.arrays.items() if name != "kept"}
        write_checkpoint(folder.final_state, Checkpoint(checkpoint.history, arrays))


def _history_from_results(folder: RunFolder) -> RunHistory:
    """Each site has to describe itself again, but one that has left keeps its place on the model's card."""
    results, task = folder.results(), folder.settings.task
    rounds = [upgrade_round(line, task) for line in read_rounds(folder.path)]
    history = RunHistory(rounds=rounds, kept_round=results.kept_round)
    history.invited = folder.record().members or {}
    for name, held in results.data.items():
        films = tuple(tuple(held.films[split].get(label, 0) for label in task.labels) for split in SPLITS)
        patients = tuple(held.patients[split] for split in SPLITS)
        history.descriptions[name] = Description(films, patients, sum(held.left_out.values()), trains=bool(patients[0]))
    return history


def _copy_results(folder: RunFolder, copy: Path) -> None:
    files = [folder.config, folder.metrics, folder.report, folder.path / "rounds.jsonl"]
    files += [file for name in ("model", "tables", "figures") for file in folder.path.glob(f"{name}/*")]
    with whole_folder(copy) as draft:
        for file in filter(Path.is_file, files):
            target = draft / file.relative_to(folder.path)
            target.parent.mkdir(exist_ok=True)
            write_whole(target, file.read_bytes())


def begin_extension(folder: RunFolder, model: Classifier) -> None:
    """`model` is the finished run's."""
    kept = to_vector(model)
    if folder.final_state.exists():
        checkpoint = read_checkpoint(folder.final_state, folder.settings)
        leave_out_frozen(checkpoint.arrays, model)
    else:
        log.info("This run kept no state of its last round, so it goes on from its model.")
        checkpoint = Checkpoint(_history_from_results(folder), {"current": kept.copy()})
    checkpoint.arrays["kept"] = kept
    history = checkpoint.history
    history.extended_after.append(len(history.rounds))
    history.cancelled = False
    copy = _copy_of(folder, len(history.rounds))
    if not copy.exists():
        _copy_results(folder, copy)
    folder.save_checkpoint(checkpoint)
    folder.mark_extension()
    log.info(f"Extending the run to {folder.settings.rounds} rounds. Its results so far are kept in {copy}.")


def abandon_extension(folder: RunFolder, history: RunHistory) -> None:
    """For one that has added no round."""
    write_whole(folder.config, (_copy_of(folder, len(history.rounds)) / folder.config.name).read_bytes())
    folder.unmark_extension()
    folder.drop_checkpoint()
