"""What a user sees of a run: progress, metrics, samples, warnings and the report."""

from rlhf.reporting.loggers import check_loggers
from rlhf.reporting.reporter import Reporter
from rlhf.reporting.timeline import Span

__all__ = ["Reporter", "Span", "check_loggers"]
