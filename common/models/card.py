"""MODEL_CARD.md."""

import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from cxrfed.common.config.settings import ModelSpec
from cxrfed.common.figures import SYNTHETIC, describe_limits, listed, started
from cxrfed.common.intervals import Estimate
from cxrfed.common.records.lineage import SEEN_BY_PACKAGED_WEIGHTS, START_NAMES
from cxrfed.common.records.metadata import ModelMetadata
from cxrfed.common.terminal import NOT_A_DEVICE, printable
from cxrfed.common.verdict import COLUMNS


def _as_text(value: object) -> str:
    """Whatever goes into the card stays text: no markup, link or new table cell."""
    match value:
        case None:
            return "–"
        case Estimate():
            return f"{value.value:.2f} ({value.low:.2f} to {value.high:.2f})"
        case float():
            return f"{value:.2f}"
    return re.sub(r"[\\`*<>\[\]|&#~$@]|:(?=/)|(?<=www)\.|\b_|_\b", r"\\\g<0>", printable(str(value)).replace("\n", " "))


@cache
def _template() -> Template:
    pages = Environment(
        loader=PackageLoader("cxrfed.common.models"), finalize=_as_text, undefined=StrictUndefined, trim_blocks=True
    )
    pages.globals.update(START_NAMES=START_NAMES, SEEN_BY_PACKAGED_WEIGHTS=SEEN_BY_PACKAGED_WEIGHTS)
    pages.globals.update(NOT_A_DEVICE=NOT_A_DEVICE, SYNTHETIC=SYNTHETIC, VERDICT_COLUMNS=COLUMNS, listed=listed)
    pages.globals.update(started=started)
    return pages.get_template("card.md")


def render_card(spec: ModelSpec, facts: ModelMetadata) -> str:
    return _template().render(spec=spec, facts=facts, limits=describe_limits(spec.task, facts))
