"""`write-units`: installing the files of deploy/, which a wheel carries through the link beside this module."""

import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from cxrfed.common.errors import InputError
from cxrfed.common.storage import write_whole
from cxrfed.common.terminal import one_line

Root = Annotated[Path, Option(metavar="DIR", help="Write below this folder, to read or package the files first.")]

_SOURCES = Path(__file__).with_name("deploy")
_USUAL_PROGRAMS = "/opt/cxrfed/bin"
_UNITS, _SCRIPTS = "etc/systemd/system", "usr/local/bin"
# The units' sandboxes hide these, or only their owner may enter them.
_OUT_OF_REACH = ("/home", "/root", "/tmp", "/var/tmp")


def _programs(command: str) -> Path:
    """The script would replace a command in its own folder, and systemd and the shell each have their own quoting."""
    folder = Path(sys.executable).parent
    if not (folder / command).is_file() or folder == Path("/", _SCRIPTS) or not re.fullmatch(r"[\w./+-]+", str(folder)):
        raise InputError(
            f"{folder}: a service cannot run {command} from here. Install cxrfed in a virtual environment whose path "
            "has no spaces or special characters, such as /opt/cxrfed."
        )
    return folder


def _install(target: Path, content: bytes, mode: int) -> str:
    if target.is_symlink():  # as `systemctl mask` makes one
        return f"Left {target} as it is, since it is a link."
    kept = ""
    if target.exists() and (earlier := target.read_bytes()) != content:
        write_whole(backup := target.with_name(f"{target.name}.old"), earlier, private=True)
        kept = f" The earlier one is now {backup.name}."
    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, content)
    target.chmod(mode)
    return f"Wrote {target}.{kept}"


def install_units(command: str, root: Path) -> None:
    """The units whose names begin with the command's, and the script of that very name."""
    programs = _programs(command)
    for source in sorted(_SOURCES.glob(f"{command}*")):
        folder, mode = (_SCRIPTS, 0o755) if source.name == command else (_UNITS, 0o644)
        content = source.read_bytes().replace(_USUAL_PROGRAMS.encode(), bytes(programs))
        try:
            print(one_line(_install(root / folder / source.name, content, mode)))
        except PermissionError as error:
            raise InputError(
                f"{error.filename}: may not be written. Run this as root, by its full path: {programs / command}"
            ) from error
    if any(map(programs.is_relative_to, _OUT_OF_REACH)):
        print(f"warning: a service may be unable to reach {programs}. Install cxrfed in /opt/cxrfed.")
    print("Nothing was started. Next: systemctl daemon-reload")
