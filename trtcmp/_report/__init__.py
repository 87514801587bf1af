"""A report as files and on the terminal. Imports neither TensorRT nor ModelOpt."""

from trtcmp._report.files import read_report, write_reports
from trtcmp._report.terminal import print_summary

__all__ = ["print_summary", "read_report", "write_reports"]
