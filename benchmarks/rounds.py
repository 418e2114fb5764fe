"""What a deployed round of B0-X costs when there is next to nothing to train on, with and without secure sums.

python -m benchmarks.rounds [CASE ...]      the numbers of the cases to run, from 0; all unless given
"""

import json
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.processes import deploy
from cxrfed.simulation.phantoms import PhantomSite, write_site

SETTINGS = ("model=b0", "model.side=32", "rounds=4")
CASES = [
    (1, "recipe=fedavg", "secure_aggregation=false"),
    (4, "recipe=fedavg", "secure_aggregation=false"),
    (4, "recipe=fedavg", "secure_aggregation=true"),
    (4, "recipe=fedavg", "secure_aggregation=false", "wire_bits=16"),
    (4, "recipe=default", "secure_aggregation=false"),
    (4, "recipe=default", "secure_aggregation=true"),
    (4, "recipe=default", "secure_aggregation=true", "wire_bits=32"),
]


def megabytes_a_round(audit_log: Path, rounds: int) -> list[Counter[str]]:
    """By kind of message, both ways, from one update to the next. The first is from the start of the run."""
    lines = [json.loads(line) for line in audit_log.read_text().splitlines()]
    updates = [at for at, line in enumerate(lines) if line["kind"] in ("Update", "Masked") and line["size"] > 1e6]
    assert len(updates) == rounds
    spans = (lines[start + 1 : end + 1] for start, end in zip([0, *updates], updates))
    return [sum((Counter({line["kind"]: line["size"] / 1e6}) for line in span), Counter()) for span in spans]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        # Six training patients of each class: enough for a site to contribute to both questions.
        sites = [write_site(Path(scratch, f"site{n}"), PhantomSite((10, 10, 10))) for n in range(4)]
        for site in sites:
            (site / "site.yaml").write_text("policy: {allow_unmasked_updates: true}")
        for number in map(int, sys.argv[1:] or range(len(CASES))):
            count, *words = CASES[number]
            rounds = deploy(Path(scratch, str(number)), sites[:count], *SETTINGS, *words)
            seconds = statistics.median(each["seconds"] for each in rounds[1:])
            traffic = megabytes_a_round(Path(scratch, str(number), sites[0].name, "audit.jsonl"), len(rounds))
            megabytes = ", ".join(f"{each.total():.2f}" for each in traffic)
            print(f"{count} sites", *words, f"{seconds:.2f} s a round; MB a site in each: {megabytes}", flush=True)
            print("  in the last:", ", ".join(f"{kind} {size:.3f}" for kind, size in traffic[-1].most_common()))
