"""Arguments and options that several subcommands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

SiteArgument = Annotated[Path, Argument(metavar="SITE", help="The folder with the films and their labels.")]
ModelFolder = Annotated[Path, Argument(metavar="MODEL", help="A model's folder, such as runs/first/model.")]
StateOption = Annotated[
    Path | None,
    Option(
        "--state",
        metavar="DIR",
        help="The folder for the client's cache, logs and models. Give every command the same, or set CXRFED_STATE.",
    ),
]
OwnKey = Annotated[Path | None, Option("--key", metavar="KEY", help="The private key that `keygen` made.")]
Device = Annotated[
    str,
    Option(envvar="CXRFED_DEVICE", help="Where to compute: auto (a GPU if there is one), cpu, cuda, cuda:N or mps."),
]
DataSetOption = Annotated[
    str | None,
    Option("--dataset", metavar="NAME", help="Use only this data set, of those under `datasets:` in site.yaml."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
