"""Each film written out as it was decoded, for a person to look through."""

from pathlib import Path

from PIL import Image

from cxrfed.client.images.decode import read_film
from cxrfed.client.images.readers import readers
from cxrfed.client.site.site import Site
from cxrfed.common.errors import InputError
from cxrfed.common.storage import private_folder, whole_file


def write_previews(site: Site, folder: Path) -> None:
    if folder.resolve().is_relative_to(site.root.resolve()):
        raise InputError(f"{folder}: is inside the site, where previews would be read as films. Choose another folder.")
    private_folder(folder)

    def write(name: str) -> None:
        _, grey = read_film(site.root / name)
        if isinstance(grey, Image.Image):
            target = folder.joinpath(*(part for part in f"{name}.png".split("/") if part not in ("", "..")))
            target.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(target, private=True) as file:
                grey.save(file, "PNG", compress_level=1)

    with readers() as pool:
        list(pool.map(write, [entry.name for entry in site.entries if entry.digest]))
