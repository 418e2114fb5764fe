"""The `listen:` and `results:` keys of site.yaml."""

import ipaddress
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from cxrfed.client.config.pacs_settings import Names, PacsSettings, Port, is_ae_title
from cxrfed.common.fields import Checked


@dataclass(frozen=True)
class ListenSettings(Checked):
    """docs/listen.md explains each key."""

    port: Port = 11112
    aet: str = "CXRFED"
    bind: str = "0.0.0.0"
    from_: Annotated[Names, Field(alias="from", max_length=1000)] = ()
    every: Annotated[float, Field(ge=0.1, le=86_400)] | None = None

    def __post_init__(self) -> None:
        if not self.from_ and not self.every:
            raise ValueError("give `from: [HOST]` for the hosts that send films, or `every: 60` to ask the PACS")
        if not is_ae_title(self.aet):
            raise ValueError("aet: an AE title has 1 to 16 ASCII characters, and no backslash")
        try:
            ipaddress.ip_address(self.bind)
        except ValueError:
            raise ValueError("bind: give one of this machine's IP addresses, or 0.0.0.0 for all") from None


@dataclass(frozen=True)
class ResultsSettings(PacsSettings):
    """Where results go. The keys that only concern searching and fetching have no effect."""

    rate: Annotated[float, Field(ge=0.01, le=10_000)] = 50


def key_of(settings: PacsSettings) -> str:
    """Under which they stand in site.yaml."""
    return "results" if isinstance(settings, ResultsSettings) else "pacs"
