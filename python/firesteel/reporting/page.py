"""The report as one HTML page, with no script."""

from ..pages import render_page
from . import wording
from .findings import Findings

_PLOT_BARS = 500


def render(report: Findings) -> str:
    return render_page(
        __package__,
        report=report,
        say=wording,
        families=wording.families(report.modules),
        plot=wording.peaks(report.memory, _PLOT_BARS),
    )
