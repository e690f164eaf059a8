"""The report as one HTML page, with no script."""

import jinja2

from . import wording
from .findings import Findings

_PLOT_BARS = 500


def render(report: Findings) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        report=report,
        say=wording,
        families=wording.families(report.modules),
        plot=wording.peaks(report.memory, _PLOT_BARS),
    )
