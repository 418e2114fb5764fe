"""The `flwr-sim` command. Each subcommand imports what it needs, so that --help answers at once."""

from typing import Annotated

import typer

from cxrfed.common.errors import Problems
from cxrfed.common.terminal import Command

app = Command("Simulate a federation of hospitals on one machine.")
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[SETTING=VALUE]...", show_default=False)]


@app.command()
def run(words: Overrides = None) -> None:
    """Train one model across simulated hospitals, and test it. Example: flwr-sim run data=SITES out=runs/first

    These are the main settings, which docs/settings.md explains:

    \b
    data=DIR        holds one folder of films for each hospital. Default: drawn practice films
    external=DIR    the same, for hospitals where the model is only tested
    out=RUN         where results go; the same command resumes a stopped run
    task=covid|tuberculosis|nih14|chexpert|FILE  or  classes=[a,b]  or  findings=[a,b]
    seeds=[0,1,2]   one run for each, with their means and the deviation between them
    model=b0  model.side=224  hierarchy=flat|hierarchical  rounds=6  seed=0
    recipe=default|fedavg|paper  device=auto  backend=local|ray
    privacy=off|dp  privacy.epsilon=8  secure_aggregation=true
    threshold=f1|none|0.95  partition=pooled|even|dirichlet|column  partition.sites=4
    """
    from cxrfed.common.config.settings import Simulation, Sweep
    from cxrfed.common.parsing.loading import parse_settings
    from cxrfed.server.report.outcome import print_outcome
    from cxrfed.simulation.experiments.seeds import names_seeds, print_seeds, run_seeds
    from cxrfed.simulation.run import simulate

    problems = Problems()
    if words and names_seeds(words):
        print_seeds(run_seeds(parse_settings(Sweep, words, problems), problems))
    else:
        print_outcome(simulate(parse_settings(Simulation, words or [], problems), problems))


@app.command()
def compare(words: Overrides = None) -> None:
    """Find out whether training together helps, or which of two recipes is better.

    It trains each hospital alone, all as a federation, all films in one place, and the federation without each
    hospital. It takes the settings of `run`, and seeds=[0,1,2]. The same command resumes.

    With recipes=[default,fedavg] it trains those two instead, and compares them patient by patient.
    """
    from cxrfed.common.config.settings import Comparison
    from cxrfed.common.parsing.loading import parse_settings
    from cxrfed.simulation.experiments.compare import run_comparison
    from cxrfed.simulation.experiments.recipes import compare_recipes

    problems = Problems()
    settings = parse_settings(Comparison, words or [], problems)
    if settings.recipes:
        compare_recipes(settings, words or [], problems)
    else:
        run_comparison(settings, problems)


@app.command()
def reproduce(words: Overrides = None) -> None:
    """Repeat a paper's experiment, and show its figures beside the new ones. The same command resumes.

    \b
    paper=efficientnet-x table=4|5|6|7|8|ablation  or  paper=imbalance
    data=DIR external=DIR out=DIR seeds=[0,1,2]  rows=[b0,b3]
    partition=folder   train as a federation. Default: all films in one place
    Any setting of `run` overrides the paper's, and the results list that difference.
    """
    from cxrfed.simulation.experiments.papers.reproduce import reproduce as run_paper

    run_paper(words or [])


@app.command()
def tune(words: Overrides = None) -> None:
    """Search for the best settings, train with them, and test once. The same command resumes.

    Settings are compared by cross-validation, on the area under the precision-recall curve (AU-PRC).

    \b
    Takes the settings of `run`, with recipe=imbalance unless set, and
    trials=50  folds=5  trial_rounds=N  candidates=5  threshold=f1|0.98
    """
    from cxrfed.simulation.experiments.tuning.command import tune as run_tuning

    run_tuning(words or [])
