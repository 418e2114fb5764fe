"""A heatmap with the words that a reader needs beside it, since a viewer shows the picture alone."""

import textwrap
from functools import cache

import numpy as np
from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFont

from cxrfed.client.inference.heatmaps import FAINTEST, overlay
from cxrfed.client.inference.predict import model_identity
from cxrfed.common.figures import SYNTHETIC
from cxrfed.common.records.metadata import ModelRecord
from cxrfed.common.terminal import NOT_A_DEVICE

SIDE = 1024  # of the film in a capture; the heatmap itself is far coarser
_MARGIN, _BAR = 16, (240, 22)
_LARGE, _SMALL = 28, 19
_MEANING = "Colour shows where the model found its reasons. It does not outline disease."


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf", size)


def reduced(grey: Image.Image) -> Image.Image:
    size = (max(round(length * SIDE / max(grey.size)), 1) for length in grey.size)
    return grey.resize((next(size), next(size)), Image.Resampling.BILINEAR, reducing_gap=1)


def with_legend(picture: Image.Image, record: ModelRecord, call: str, figures: str) -> Image.Image:
    name, digest = model_identity(record).values()
    texts = [(f"Flagged: {call}", _LARGE, "white"), (figures, _SMALL, "white"), (_MEANING, _SMALL, "silver")]
    texts.append((f"cxrfed model {name}, SHA-256 {digest[:12]}", _SMALL, "silver"))
    if record.synthetic:
        texts.append((SYNTHETIC, _SMALL, "yellow"))
    texts.append((NOT_A_DEVICE, _SMALL, "yellow"))
    lines = [(line, size, ink) for text, size, ink in texts for line in textwrap.wrap(text, int(1.65 * SIDE / size))]
    top = picture.height + _MARGIN
    page = Image.new("RGB", (SIDE, top + _BAR[1] + _MARGIN + sum(size * 3 // 2 for _, size, _ in lines)))
    page.paste(picture, ((SIDE - picture.width) // 2, 0))
    pen, heat = ImageDraw.Draw(page), np.tile(np.linspace(FAINTEST, 1, _BAR[0]), (_BAR[1], 1))
    start = _MARGIN + 80
    page.paste(overlay(Image.new("L", _BAR, 190), heat), (start, top))
    pen.text((_MARGIN, top), "weaker", "silver", _font(_SMALL))
    pen.text((start + _BAR[0] + 10, top), "stronger", "silver", _font(_SMALL))
    top += _BAR[1] + _MARGIN // 2
    for line, size, ink in lines:
        pen.text((_MARGIN, top), line, ink, _font(size))
        top += size * 3 // 2
    return page
