"""One page that opens offline, and reads without JavaScript."""

from __future__ import annotations

from functools import lru_cache
from html import escape

import jinja2
from markupsafe import Markup

from lightning_gpu_health.record import settings, units
from lightning_gpu_health.record.report import Report
from lightning_gpu_health.render import wording
from lightning_gpu_health.render.charts import STACK_ORDER, Plot


@lru_cache(maxsize=1)
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_gpu_health.render", "page"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else wording.as_text(value),
    )
    environment.globals.update(wording=wording, units=units)
    return environment.get_template("report.html")


def page(report: Report) -> str:
    shares = dict(wording.shares(report))
    return _template().render(
        report=report,
        plot=Plot(report),
        shares=[(phase, shares[phase]) for phase in STACK_ORDER if phase in shares],
        settings=settings.of(report),
    )


class NotebookReport(Report):
    """A report that shows as its page in a notebook; in a frame, so that their styles stay apart."""

    @classmethod
    def of(cls, report: Report) -> Report:
        return cls(**vars(report))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and vars(self) == vars(other)

    def _repr_html_(self) -> str:
        style = "width:100%;height:720px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(page(self))}"></iframe>'
