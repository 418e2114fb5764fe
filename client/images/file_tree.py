"""The files under a folder, and the path patterns of site.yaml."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

MAX_DEPTH = 100
# What file systems keep at the top of a disk, closed to ordinary users. They hold no films.
_SYSTEM_FOLDERS = {"lost+found", "system volume information", "$recycle.bin"}


@dataclass
class FileTree:
    """Paths are relative to the root, with forward slashes."""

    names: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)  # folder: the cause and its remedy
    system_folders: list[str] = field(default_factory=list)  # unreadable too, but no fault


def list_files(root: Path) -> FileTree:
    """Every file outside hidden folders, in a stable order. Links are followed, each folder once."""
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
