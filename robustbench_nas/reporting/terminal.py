"""Printing a report."""

from rich.console import Console

from robustbench_nas.reporting.formats.console import print_table
from robustbench_nas.reporting.results.run_results import RunResults
from robustbench_nas.reporting.tables.layouts import text_table
from robustbench_nas.reporting.tables.leaderboard import leaderboard_table


def print_tables(report: RunResults, console: Console) -> None:
    for table in report.tables:
        print_table(text_table(table, report.run), console)


def print_leaderboard(report: RunResults, console: Console) -> None:
    print_table(leaderboard_table(report), console, report.run.provenance)
