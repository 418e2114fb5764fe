"""The files under a folder, and the path patterns of site.yaml."""

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cxrfed.client.images import archives
from cxrfed.client.images.film import Refused

MAX_DEPTH = 100
# What file systems keep at the top of a disk, closed to ordinary users. They hold no films.
_SYSTEM_FOLDERS = {"lost+found", "system volume information", "$recycle.bin"}


@dataclass
class FileTree:
    """Paths are relative to the root, with forward slashes."""

    names: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)  # folder: the cause and its remedy
    system_folders: list[str] = field(default_factory=list)  # unreadable too, but no fault


@archives.kept_open()
def list_files(root: Path) -> FileTree:
    """Every file outside hidden folders, in a stable order. Links are followed, each folder once.

    An archive counts as a folder, and may be the root. One that cannot be read is listed as a file, which is refused.
    """
    try:
        if archives.is_archive(root.name) and not os.path.isdir(root):
            return FileTree(archives.list_archive(root))
        tree = _walk(root)
        if any(map(archives.is_archive, tree.names)):
            by_base_name = {posixpath.basename(name): name for name in tree.names}
            tree.names = [each for name in tree.names for each in _contents(root, name, by_base_name)]
        return tree
    except (Refused, OSError) as why:
        return FileTree(unreadable={".": str(why)})


def _contents(root: Path, name: str, by_base_name: dict[str, str]) -> list[str]:
    """An archive is often left beside what was unpacked from it, and those films must not count twice."""
    if not archives.is_archive(name):
        return [name]
    try:
        members = archives.list_archive(root / name)
    except (Refused, OSError):
        return [name]
    folder, own_folder = (root / name).parent, (root / name).with_name(archives.unpacked_name(posixpath.basename(name)))

    def is_unpacked(member: str) -> bool:
        namesake = by_base_name.get(posixpath.basename(member))
        places = (folder / member, own_folder / member, root / namesake) if namesake else ()
        return any(archives.has_same_bytes(root / name / member, place) for place in places)

    return [f"{name}/{member}" for member in members if not is_unpacked(member)]


def _walk(root: Path) -> FileTree:
    tree, seen, waiting = FileTree(), set(), [""]
    while waiting:
        prefix = waiting.pop()
        folder = prefix.rstrip("/") or "."
        if prefix.count("/") > MAX_DEPTH:
            tree.unreadable[folder] = f"is more than {MAX_DEPTH} folders deep. Move its films higher up."
            continue
        real = os.path.realpath(root / folder)
        if real in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(root / folder) as listing:
                children = sorted((child.name, _is_folder(child)) for child in listing)
        except OSError as error:
            if os.path.basename(folder).casefold() in _SYSTEM_FOLDERS:
                tree.system_folders.append(folder)
            else:
                tree.unreadable[folder] = f"cannot be read ({error.strerror}). Check its permissions."
            continue
        tree.names += [prefix + name for name, is_folder in children if not is_folder]
        waiting += [f"{prefix}{name}/" for name, is_folder in reversed(children) if is_folder and name[0] != "."]
    return tree


def _is_folder(child: os.DirEntry) -> bool:
    try:
        return child.is_dir()
    except OSError:
        return False  # a link that loops or leads somewhere closed; reading it as a film names the cause


def path_filter(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Whether a path holds a file or folder, or a run of them, that a pattern names. `*` stays within one name."""
    if not patterns:
        return lambda name: False
    tidy = (pattern.replace("\\", "/").removeprefix("./").strip("/") for pattern in patterns)
    choices = (re.escape(pattern).replace(r"\*\*", ".*").replace(r"\*", "[^/]*") for pattern in tidy)
    search = re.compile(f"(?:^|/)(?:{'|'.join(choices)})(?:/|$)", re.IGNORECASE).search
    return lambda name: search(name) is not None
