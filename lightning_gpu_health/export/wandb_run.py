"""What is special to Weights & Biases. The run is the user's: it is never started or finished here."""

from __future__ import annotations

from typing import Any, Sequence

from lightning_gpu_health.export.sinks import Ending, Sink
from lightning_gpu_health.record.figures import METRICS
from lightning_gpu_health.record.finding import Finding
from lightning_gpu_health.record.report import Report
from lightning_gpu_health.render import wording

SECTION = "gpu_health/"
_AXIS = "trainer/global_step"


class WandbRun:
    """A bare run as a logger. Our rows join the user's next one, so that they use up none of the user's steps."""

    def __init__(self, run: Any) -> None:
        self.experiment = run
        self._left_at: int | None = None

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        if self.experiment.step == self._left_at:  # the user has logged nothing since, so our last row still waits
            self.experiment.log({}, commit=True)
        self.experiment.log({**metrics, _AXIS: step}, commit=False)
        self._left_at = self.experiment.step


class WandbSink(Sink):
    """Tables cost milliseconds, so they go out only on a new warning and at the end."""

    def __init__(self, logger: Any, section: str, alerts: bool, with_media: bool) -> None:
        self._run, self._alerts, self._with_media, self._step = logger.experiment, alerts, with_media, 0
        prefix = getattr(logger, "_prefix", "")
        self._section = f"{prefix}{logger.LOGGER_JOIN_CHAR}{section}" if prefix else section
        self._own_axis = not getattr(logger, "_wandb_init", {}).get("sync_tensorboard")
        if self._own_axis:  # Lightning defines the axis only for a run that it started itself
            for name in METRICS:
                self._run.define_metric(self._section + name, step_metric=_AXIS)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._step = step

    def conclude(self, ending: Ending) -> None:
        self.announce(ending.report, ending.new, ending.page if self._with_media else None)

    def announce(self, report: Report, new: Sequence[Finding], page: str | None = None) -> None:
        import wandb

        if not self._with_media:
            return
        ended = report.status != "running"
        media: dict[str, Any] = {"findings": _findings_table(wandb, report)}
        if page is not None:
            media["report"] = wandb.Html(page, inject=False)
        if ended and report.places:
            media["lines"] = wandb.Table(columns=list(wording.PLACE_COLUMNS), data=wording.place_rows(report))
        if ended and report.timeline.steps:
            media["time_by_phase"] = _phase_chart(wandb, report)
        row = {self._section + name: value for name, value in media.items()}
        if ended and self._own_axis:
            row[_AXIS] = self._step
        # During training the table joins the next row, so that it uses up none of W&B's own steps.
        self._run.log(row, commit=ended)
        summary = {
            "verdict": wording.verdict(report),
            "warnings": len(report.warnings),
            "top_finding": report.warnings[0].code if report.warnings else "none",
            "busy_fraction": report.busy_fraction,
            "busy_source": report.busy_source,
            "gate": report.gate and report.gate.verdict,
        }
        self._run.summary.update({self._section + name: value for name, value in summary.items() if value is not None})
        for finding in new if self._alerts else ():
            lines = [finding.message, *(f"{label}: {text}" for label, text in wording.details(finding, report))]
            text = "\n".join(map(wording.as_text, lines))
            title = wording.as_text(" ".join(("gpu-health:", *finding.key)).strip())[:63]
            self._run.alert(title=title, text=text, level="WARN")


def _findings_table(wandb: Any, report: Report) -> Any:
    rows = []
    for finding in report.findings:
        details = dict(wording.details(finding, report))
        where = wording.place(finding) or ""
        texts = [details.get(label, "") for label in ("evidence", "fix", "gain")]
        rows.append([finding.severity, finding.code, finding.message, where, *texts, finding.lost_fraction])
    columns = ["severity", "code", "message", "where", "evidence", "fix", "gain", "lost_fraction"]
    return wandb.Table(columns=columns, data=rows)


def _phase_chart(wandb: Any, report: Report) -> Any:
    windows = [window for window in report.timeline.windows if window.steps and window.wall > 0]
    return wandb.plot.line_series(
        xs=[window.end_step for window in windows],
        ys=[[window.phase(phase) / window.wall for window in windows] for phase in report.seconds],
        keys=list(report.seconds),
        title="Where the time goes (share of wall time)",
        xname="batch",
    )
