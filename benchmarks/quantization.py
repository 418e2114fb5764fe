"""What sending a round's change in 8 bits does to it: the same run with wire_bits=32 and with 8.

python -m benchmarks.quantization SITES [SETTING=VALUE ...]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import cxrfed
from benchmarks.processes import read_rounds
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Failed
from cxrfed.server.strategies.base import Round, RoundRecord, StrategyState


class Measured(cxrfed.FedAvg):
    def run_round(self, federation: Federation, state: Any, round: Round) -> tuple[StrategyState, RoundRecord] | Failed:
        outcome = super().run_round(federation, state, round)
        if not isinstance(outcome, Failed) and self.settings.wire_bits == 8:
            exact, parameters = outcome[0].current, federation.layout.is_parameter
            change = (exact - state.current)[parameters].astype(float)
            error = (federation.quantized(state.current, exact, round.number) - exact)[parameters].astype(float)
            size, along = np.linalg.norm(error) / np.linalg.norm(change), error @ change / (change @ change)
            print(f"round {round.number}: the error is {size:.2%} of the change, and {along:.4%} along it", flush=True)
        return outcome


if __name__ == "__main__":
    data, *words = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        for bits in (32, 8):
            out = Path(scratch, str(bits))
            cxrfed.simulate(*words, wire_bits=bits, strategy=Measured, data=data, out=out, state=Path(scratch, "state"))
            for name in ("val_auroc", "val_loss"):
                print(f"wire_bits={bits}: {name} by round:", *(f"{line[name]:.4f}" for line in read_rounds(out)))
