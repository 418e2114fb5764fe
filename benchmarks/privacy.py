"""What differential privacy costs: healthy against sick within each site, scored without noise, against ε.

    python -m benchmarks.privacy SITES OUT [--epsilons 8,3,1,none] [--runs 3] [--membership] [SETTING=VALUE ...]

Beside the exact figures stands the noisy one that each private run reported. Finished runs in OUT are not repeated.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

import cxrfed
from cxrfed.client.hospital import Hospital
from cxrfed.client.inference.evaluate import Evaluation, evaluate_site
from cxrfed.client.inference.loading import open_model
from cxrfed.client.state import StateFolder
from cxrfed.common.metrics.summary import Metrics


def evaluated(run: Path, sites: Path, split: str, state: Path, device: str) -> dict[str, Evaluation]:
    """What `flwr-client evaluate` computes at each site."""
    model = open_model(run / "model", device)
    return {
        site.name: evaluate_site(model, Hospital(StateFolder(state), site, simulated=True), split)
        for site in sorted(sites.iterdir())
    }


def accuracy(tests: dict[str, Evaluation]) -> dict[str, float]:
    calls = next(iter(tests.values())).model.calls
    together = Metrics.of_sites([each.metrics().tally for each in tests.values()], calls)
    figures = {name: each.metrics().summary()["healthy_against_sick"] for name, each in tests.items()}
    figures["balanced accuracy over all sites"] = together.summary()["balanced_accuracy"]
    return {name: value for name, value in figures.items() if value is not None}


def membership(members: dict[str, Evaluation], others: dict[str, Evaluation]) -> float:
    """The chance that a training film has a lower loss than a test film of the same site and label."""
    wins = []
    for name, inside in members.items():
        for label in range(len(inside.record.task.classes)):
            trained, unseen = (
                each.scores[(each.film_set.labels == label).any(axis=1), label] for each in (inside, others[name])
            )
            if len(trained):
                wins += ((np.sign(trained - unseen[:, None]) + 1) / 2).mean(axis=1).tolist()
    return float(np.mean(wins))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("words", nargs="*", metavar="SETTING=VALUE")
    parser.add_argument("--epsilons", default="8,3,1,none")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--membership", action="store_true", help="Also attack the weights by a threshold on the loss.")
    options = parser.parse_intermixed_args()
    given = dict(word.partition("=")[::2] for word in options.words)
    state = Path(given.get("state", options.out / "state"))
    words = [f"{key}={value}" for key, value in ({"state": state} | given).items()]
    place = state, given.get("device", "auto")

    for epsilon in options.epsilons.split(","):
        private = [] if epsilon == "none" else ["privacy=dp", f"privacy.epsilon={epsilon}"]
        figures = defaultdict(list)
        for seed in range(options.runs):
            run = options.out / f"{epsilon}-{seed}"
            if not (run / "metrics.json").exists():
                try:
                    cxrfed.simulate(*words, *private, data=options.sites, out=run, seed=seed)
                except cxrfed.InputError as refusal:
                    print(f"ε = {epsilon}, run {seed} was refused: {refusal}", flush=True)
                    continue
            tests = evaluated(run, options.sites, "test", *place)
            found = accuracy(tests)
            if options.membership:
                found["membership AUROC"] = membership(evaluated(run, options.sites, "train", *place), tests)
            for name, value in found.items():
                figures[name].append(value)
            reported = json.loads((run / "metrics.json").read_text())["test"]["within"]["healthy_against_sick"]
            print(f"ε = {epsilon}, run {seed}: {found}; reported within sites: {reported}", flush=True)
        means = (f"{name} {np.mean(each):.3f} (range {np.ptp(each):.3f})" for name, each in figures.items())
        print(f"ε = {epsilon}:", "; ".join(means) or "no run gave a model", flush=True)


if __name__ == "__main__":
    main()
