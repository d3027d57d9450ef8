"""Runs compared on one self-contained HTML page."""

from paceline.runs.report.page import write_report

__all__ = ["write_report"]
