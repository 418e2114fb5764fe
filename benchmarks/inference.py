"""The memory of `flwr-client predict` over 1,000 and 10,000 films."""

import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.processes import cost, line
from cxrfed.common.config.settings import Simulation
from cxrfed.common.models.folder import save_model
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.records.metadata import ModelMetadata
from cxrfed.server.jobs.pretrained import starting_model
from cxrfed.simulation.phantoms import Scanner, draw

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        save_model(
            starting_model(parse_settings(Simulation, ["model.side=64"])), Path(scratch, "small"), ModelMetadata()
        )
        Image.fromarray(draw(0, Scanner(), np.random.default_rng(0))[0]).save(film := Path(scratch, "film.png"))
        for count in (1000, 10_000):
            (folder := Path(scratch, str(count))).mkdir()
            for number in range(count):
                os.link(film, folder / f"{number}.png")
            print(f"predict, {count:,} films:", cost(line("flwr-client", "predict", Path(scratch, "small"), folder)))
