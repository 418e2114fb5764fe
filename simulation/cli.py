"""The `flwr-sim` command. Each subcommand imports what it needs, so that --help answers at once."""

from typing import Annotated

import typer

from common.errors import Problems
from common.terminal import Command

app = Command("Simulate a federation of hospitals on one machine.")
Words = Annotated[list[str] | None, typer.Argument(metavar="[SETTING=VALUE]...", show_default=False)]


@app.command()
def run(words: Words = None) -> None:
    """Train one model across sites, and test it.

    \b
    data=DIR        one folder a site; without it, synthetic phantoms
    external=DIR    sites that are only tested on
    out=RUN         where results go; the same command resumes a stopped run
    model=b0  model.side=224  hierarchy=flat|hierarchical  rounds=8  seed=0
    recipe=default|fedavg|paper  device=auto  backend=local|ray
    privacy=off|dp  privacy.epsilon=8  secure_aggregation=true
    """
    from common.config import Simulation
    from common.overrides import parse_settings
    from server.results import print_outcome
    from simulation.run import simulate

    problems = Problems()
    print_outcome(simulate(parse_settings(Simulation, words or [], problems), problems))


@app.command()
def compare(words: Words = None) -> None:
    """Did joining help? Train each site alone, the federation, all films pooled, and each site left out.

    Takes the settings of `run`, and seeds=[0,1,2]. The same command resumes.
    """
    from common.config import Comparison
    from common.overrides import parse_settings
    from simulation.compare import run_comparison

    problems = Problems()
    run_comparison(parse_settings(Comparison, words or [], problems), problems)
