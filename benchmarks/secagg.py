"""What one secure sum of B0-X updates costs, with all its sites and with a tenth of them dropping out.

    python -m benchmarks.secagg [SITES ...]      10 and 100 unless given

The product's own code runs at both ends, in one process, and every message is serialised. The sites that drop out do so
at the worst moment: after they have shared their keys. The weights that are sent before a sum are not counted.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from flwr.app import Message

from cxrfed.client.answers.secagg import SecureSum
from cxrfed.common.config.settings import Settings
from cxrfed.common.models.network import Classifier
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import Mask, Reply, Request, StartSum, Train, Update, Weights
from cxrfed.common.protocol.sums import sum_format, summand
from cxrfed.common.protocol.vector import Layout, to_vector
from cxrfed.server.federation.replies import Sum
from tests.scripted import Scripted, plan_for

PART_WEIGHTS = (100,) * 5


class TimedSites(Scripted):
    """All send the same update, which is kept once to save memory."""

    def __init__(self, model: Classifier, sites: int, dropping: int, folder: Path) -> None:
        names = [f"site{number:03}" for number in range(sites)]
        super().__init__(model, dict.fromkeys(names, PART_WEIGHTS), None, folder, dict.fromkeys(names[:dropping], Mask))
        layout, start = Layout(model), to_vector(model)
        self.request = Train(plan_for(model, secure=True), Weights(layout.digest, start), 1, 0.1)
        self.change = np.random.default_rng(0).normal(0, 1e-3, layout.size).astype(np.float32) * layout.is_parameter
        update = Update(Weights(layout.digest, start + self.change), PART_WEIGHTS, 1.0)
        self.part, self.form = summand(self.request, update, layout), sum_format(self.request, model, layout)
        self.seconds: Counter[str] = Counter()
        self.sizes: Counter[str] = Counter()
        self.waiting: list[Message] = []
        self.at_sites = 0.0

    def reply(self, name: str, request: Request) -> Reply:
        started = time.process_time()
        if isinstance(request, StartSum):
            self.sums[name] = SecureSum(request, self.part, self.form, self.folder / name, 2)
            reply = self.sums[name].keys()
        else:
            self.sizes[name] += len(wire.to_bytes(request))
            reply = super().reply(name, request)
        self.sizes[name] += len(wire.to_bytes(reply))
        self.seconds[name] += time.process_time() - started
        return reply

    def deliver(self, message: Message) -> None:
        self.waiting.append(message)

    def pull_messages(self, message_ids: list[str]) -> list[Message]:
        """One site answers at a time."""
        started = time.process_time()
        while self.waiting and not self.replies:
            super().deliver(self.waiting.pop())
        self.at_sites += time.process_time() - started
        return super().pull_messages(message_ids)


def measure(model: Classifier, sites: int, dropping: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        grid = TimedSites(model, sites, dropping, Path(scratch))
        federation, started = grid.federation(secure=True), time.process_time()
        total = federation.sum(grid.request, grid.weights)
        coordinator = time.process_time() - started - grid.at_sites
    assert isinstance(total, Sum) and len(total.sites) == sites - dropping
    error = np.abs(total.vector[:-1] / total.total_weights[-1] - grid.change).max()
    seconds, size = (np.median([each[name] for name in total.sites]) for each in (grid.seconds, grid.sizes))
    return (
        f"{sites} sites, {dropping} dropping out: {seconds:.2f} CPU s and {size / 1e6:.2f} MB a site, "
        f"{coordinator:.2f} CPU s at the coordinator; largest error {error:.1e}"
    )


if __name__ == "__main__":
    network = Classifier(Settings().spec)
    for count in map(int, sys.argv[1:] or (10, 100)):
        for lost in (0, count // 10):
            print(measure(network, count, lost), flush=True)
