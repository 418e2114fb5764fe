"""The ServerApp: one job on one Grid. Simulation and deployment differ only in the Grid."""

from dataclasses import dataclass, field

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid, ServerApp

from cxrfed.server.federation.clock import Clock
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.progress import Progress
from cxrfed.server.federation.waiting import QuorumPolicy
from cxrfed.server.jobs.base import Job
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.transport.grid import SiteGrid


@dataclass(frozen=True)
class Coordinator:
    policy: QuorumPolicy
    progress: Progress
    clock: Clock = field(default_factory=Clock)
    sites_hold_weights: bool = False  # between requests, as `flwr-client run` does
    opened: float | None = None  # by the clock: since when sites could connect, if that was before this job

    def federation(self, job: Job, folder: RunFolder, grid: SiteGrid) -> Federation:
        return Federation(
            grid,
            job.plan(folder),
            job.model,
            self.policy,
            self.progress,
            self.clock,
            chosen=folder.settings.sites,
            sites_hold_weights=self.sites_hold_weights,
            opened=self.opened,
        )

    def run(self, job: Job, folder: RunFolder, grid: SiteGrid) -> None:
        app = ServerApp()

        @app.main()
        def main(_: Grid, context: Context) -> None:
            job.run(self.federation(job, folder, grid), folder)

        with self.progress.live():
            app(grid, Context(grid.run.run_id, 0, {}, RecordDict(), {}))
