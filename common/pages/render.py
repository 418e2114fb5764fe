"""Filling in a page. Everything put into one is escaped."""

from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from cxrfed.common.figures import SYNTHETIC, figure, focus_of, headline, lead_figure, without
from cxrfed.common.terminal import NOT_A_DEVICE


def render(package: str, template: str, **values: Any) -> str:
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("cxrfed.common.pages")])
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    pages.globals.update(figure=figure, focus_of=focus_of, headline=headline, lead_figure=lead_figure, without=without)
    pages.globals.update(NOT_A_DEVICE=NOT_A_DEVICE, SYNTHETIC=SYNTHETIC)
    pages.filters["number"] = lambda value: "–" if value is None else f"{value:.2f}"
    return pages.get_template(template).render(values)
