"""A site's films, stored like the paper's training films, so that size and tone say nothing of their source.

python -m benchmarks.stored_alike SITE OUT
"""

import shutil
import sys
from pathlib import Path

from PIL import Image, ImageOps

_SIZE = (256, 256)

if __name__ == "__main__":
    site, out = map(Path, sys.argv[1:])
    (out / "images").mkdir(parents=True)
    shutil.copyfile(site / "labels.csv", out / "labels.csv")
    for file in site.glob("images/*"):
        resized = Image.open(file).convert("L").resize(_SIZE, Image.Resampling.LANCZOS)
        ImageOps.equalize(resized).save(out / "images" / file.name, quality=92)
