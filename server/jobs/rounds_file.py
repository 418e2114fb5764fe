"""The console's way to a run's rounds."""

from cxrfed.server.report.rounds_file import read_rounds

__all__ = ["read_rounds"]
