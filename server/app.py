"""The ServerApp: a run from its first message to its report."""

from dataclasses import dataclass

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid, ServerApp

from common.models.folder import load_model, save_model
from common.models.network import Classifier
from common.models.vector import Layout, load_vector, to_vector
from common.protocol import Finish, Plan, Weights
from common.storage import write_whole
from common.terminal import say
from server.checks import ReplyChecks
from server.federation import Patience
from server.grid import SiteGrid
from server.pretrained import starting_model
from server.progress import Progress
from server.report.run_report import render_run
from server.results import final_test
from server.roster import Roster
from server.rounds import Rounds
from server.run_folder import Checkpoint, History, RunFolder

_HAND_OVER_SECONDS = 600.0


def load_start(folder: RunFolder) -> Classifier:
    """The model to go on from. A run that resumes has no need of the pretrained weights."""
    if folder.finished:
        return load_model(folder.model)[0]
    return Classifier(folder.settings.spec) if folder.resumable else starting_model(folder.settings)


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    model: Classifier
    progress: Progress
    patience: Patience | None = None  # None in a simulation
    synthetic: bool = False

    def play(self, grid: SiteGrid) -> None:
        app = ServerApp()
        app.main()(self._main)
        with self.progress.live():
            app(grid, Context(grid.run.run_id, 0, {}, RecordDict(), {}))

    def _main(self, grid: Grid, context: Context) -> None:
        assert isinstance(grid, SiteGrid)
        folder, settings, layout = self.folder, self.folder.settings, Layout(self.model)
        plan = Plan(folder.record().id, settings.spec, settings.recipe, settings.seed)
        checkpoint = folder.load_checkpoint() if folder.resumable and not folder.finished else Checkpoint(History(), {})
        checks = ReplyChecks(self.model, layout)
        roster = Roster(grid, plan, checkpoint.history.descriptions, checks, self.progress, self.patience)
        if not folder.finished:
            self._train(Rounds(settings, plan, self.model, layout, roster, self.progress), roster, checkpoint)
            self._conclude(plan, Weights(layout.digest, checkpoint.arrays["kept"]), roster, checkpoint.history)
        if self.patience:
            self._hand_over(Finish(plan, Weights(layout.digest, to_vector(self.model))), roster, self.patience)

    def _train(self, rounds: Rounds, roster: Roster, checkpoint: Checkpoint) -> None:
        progress, lines = self.progress, checkpoint.history.rounds
        if checkpoint.arrays:
            say(f"Resuming after round {len(lines)}.")
        else:
            progress.begin("waiting for the sites")
            roster.gather()
            say(f"Training on {roster.films('train').sum():,} films at {', '.join(roster.trainers)}.")
            checkpoint.arrays["current"] = rounds.start(to_vector(self.model))
            self.folder.save_checkpoint(checkpoint)
        progress.round = len(lines)
        while len(lines) < progress.rounds:
            progress.round = len(lines) + 1
            roster.federation.missed = {}
            roster.gather()
            rounds.play(checkpoint)
            line = lines[-1]
            line["missed"] = {
                name: why for name, why in roster.federation.missed.items() if name not in roster.external
            }
            self.folder.save_checkpoint(checkpoint)
            progress.finished([each["seconds"] for each in lines], line["missed"])
            progress.announce(line)

    def _conclude(self, plan: Plan, kept: Weights, roster: Roster, history: History) -> None:
        load_vector(self.model, kept.vector)
        save_model(self.model, self.folder.model, run=plan.run, synthetic=self.synthetic)
        self.progress.begin("testing")
        roster.federation.missed = {}
        roster.gather()
        results = final_test(self.folder.settings, plan, kept, roster, history, self.synthetic)
        write_whole(self.folder.report, render_run(results))
        self.folder.finish(results.metrics())

    def _hand_over(self, request: Finish, roster: Roster, patience: Patience) -> None:
        self.progress.begin("handing over the model")
        federation, record = roster.federation, self.folder.record()
        lacking = federation.grid.members().keys() - record.delivered
        for name, _ in federation.ask(request, lacking, quorum=0, deadline=min(patience.deadline, _HAND_OVER_SECONDS)):
            record.delivered.append(name)
            self.folder.save_record(record)
        if lacking := lacking - set(record.delivered):
            say(f"{', '.join(sorted(lacking))} did not collect the model. The same command offers it again.")
