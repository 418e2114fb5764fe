"""Helpers that several test files share."""

import contextlib
import io
import json
import os
import signal
import subprocess
import time
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from cxrfed.common.config.settings import ModelSpec, Simulation
from cxrfed.common.config.training import PLAIN_FEDAVG, Recipe
from cxrfed.common.errors import Problems
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.protocol.messages import Plan
from cxrfed.simulation.phantoms import Scanner, draw
from tests.processes import program, run_here

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the sample data in ../shared")
needs_gpu = pytest.mark.gpu
# A real EfficientNet, small enough for a round in a fraction of a second.
TINY = ("model=test_efficientnet", "model.side=32", "model.weights=random")
# The shared runs' settings: with them it learns enough that its verdict does not turn on rounding.
THREE_ROUNDS = (*TINY, "recipe.learning_rate=0.002", "recipe.augmentation=none", "rounds=3")
# With these it learns the phantoms in three rounds, whatever the default rates are.
APT = (*TINY, "recipe.learning_rate=0.003", "recipe.augmentation=none", "model.head=linear")
APT += ("recipe.batch_size=32", "recipe.min_steps=12", "recipe.head_rate=1.67", "recipe.keep_optimizer=false")
APT += ("recipe.scale_rate=false",)


def plain_recipe(**changes):
    """Plain FedAvg. `.local` is the part that travels."""
    return Recipe(**PLAIN_FEDAVG | changes)


PLAN = Plan("20260101-000000-0123abcd", ModelSpec("efficientnet_b0"), plain_recipe().local, 0)


def command(name, *words, status=0, cwd=None, env=None):
    """Runs a command in this process. With `env`, even an empty one, it runs the installed program instead."""
    if env is None and "backend=ray" in words:
        env = {}  # Ray keeps state for the whole process
    if env is None:
        done = _in_this_process(name, words, cwd)
    else:
        line = [program(name), *map(str, words)]
        done = subprocess.run(line, capture_output=True, text=True, cwd=cwd, env=os.environ | env, timeout=300)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def _in_this_process(name, words, cwd):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.enter_context(mock.patch.dict(os.environ))  # `--device cpu` hides the GPUs
        stack.enter_context(contextlib.chdir(cwd or "."))
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        status = run_here(name, words)
    return subprocess.CompletedProcess([name, *words], status, out.getvalue(), err.getvalue())


def simulate(out, *words, **paths):
    from cxrfed.simulation import run

    problems = Problems()
    words = [*words, *(f"{key}={value}" for key, value in paths.items()), f"out={out}"]
    return run.simulate(parse_settings(Simulation, words, problems), problems).path


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def rounds(folder):
    file = folder / "rounds.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def weights(folder):
    tensors = safetensors.numpy.load_file(folder / "model" / "model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def allow_unmasked(site, **policy):
    """So that it can train alone, or without secure aggregation."""
    (site / "site.yaml").write_text(f"policy: {json.dumps({'allow_unmasked_updates': True} | policy)}")
    return site


@cache
def _drawn(seed, label):
    return draw(label, Scanner(), np.random.default_rng(seed))[0]


def film(seed, label=0):
    return _drawn(seed, label).copy()


@cache
def _encoded(seed, label, suffix):
    Image.fromarray(film(seed, label)).save(file := io.BytesIO(), Image.registered_extensions()[suffix.lower()])
    return file.getvalue()


def save_film(path, seed, label=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_encoded(seed, label, path.suffix))
    return path


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return found
