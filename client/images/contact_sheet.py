"""Many pictures on one page, for a person to see at a glance what was left out."""

import io
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from cxrfed.client.images.decode import read_film
from cxrfed.client.images.readers import readers
from cxrfed.common.storage import write_whole

MAX_PICTURES = 240
_COLUMNS, _TILE, _GAP, _LINE = 6, 220, 10, 15


def write_contact_sheet(root: Path, pictures: Sequence[tuple[str, str]], target: Path) -> None:
    """A PNG of (name below `root`, caption) pairs. Past MAX_PICTURES, they are taken at even steps."""
    count = min(len(pictures), MAX_PICTURES)
    shown = [pictures[index * len(pictures) // count] for index in range(count)]

    def tile(name: str) -> Image.Image:
        _, grey = read_film(root / name)
        if not isinstance(grey, Image.Image):
            return Image.new("L", (_TILE, _TILE))
        return ImageOps.pad(grey, (_TILE, _TILE), Image.Resampling.BILINEAR)

    width, height, heading = _TILE + _GAP, _TILE + 2 * _LINE + _GAP, 2 * _GAP + _LINE
    sheet = Image.new("L", (_COLUMNS * width + _GAP, heading + -(-count // _COLUMNS) * height), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    pen.text((_GAP, _GAP), f"Left out by their look: {count:,} of {len(pictures):,} pictures", font=font)
    with readers() as pool:
        for index, picture in enumerate(pool.map(tile, [name for name, _ in shown])):
            left, top = _GAP + index % _COLUMNS * width, heading + index // _COLUMNS * height
            sheet.paste(picture, (left, top))
            for line, text in enumerate(shown[index]):
                pen.text((left, top + _TILE + line * _LINE), _fitted(text, font), font=font)
    encoded = io.BytesIO()
    sheet.save(encoded, "PNG", compress_level=3)
    write_whole(target, encoded.getvalue(), private=True)


def _fitted(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont) -> str:
    """The text's end, which tells files apart, as far as it fits under a tile."""
    text = "".join(letter if letter.isprintable() else "?" for letter in text[-80:])
    while font.getlength(text) > _TILE:
        text = "…" + text[2:]
    return text
