"""`flwr-client`, noting at the start of each round how long it has spent in the network and the optimiser."""

import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from cxrfed.client.answers.plain_handler import PlainHandler
from cxrfed.client.cli import app
from cxrfed.common.models.network import Head, Stage


class Stopwatch:
    def __init__(self, file: Path) -> None:
        self._file, self._inside, self._marks = file, 0.0, []

    def counting(self, function: Callable) -> Callable:
        @functools.wraps(function)
        def counted(*arguments: Any, **options: Any) -> Any:
            started = time.monotonic()
            result = function(*arguments, **options)
            self._inside += time.monotonic() - started
            return result

        return counted

    def marking(self, function: Callable) -> Callable:
        def marked(*arguments: Any) -> Any:
            self._marks.append((time.monotonic(), self._inside))
            self._file.write_text(json.dumps(self._marks))
            return function(*arguments)

        return marked


if __name__ == "__main__":
    watch = Stopwatch(Path(sys.argv[sys.argv.index("--state") + 1] + ".times"))
    for owner, name in ((Stage, "features"), (Head, "forward"), (torch.Tensor, "backward"), (torch.optim.Adam, "step")):
        setattr(owner, name, watch.counting(getattr(owner, name)))
    PlainHandler.train = watch.marking(PlainHandler.train)
    app()
