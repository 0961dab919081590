"""Top-level control flow of `ineq check`."""

import json
import sys
from typing import TextIO

from ineq.cli import EXIT_ERROR, EXIT_STATUS_BY_VERDICT, distributed, plot_output, terminal
from ineq.cli.options import Options, validate_options
from ineq.cli.task import prepare_task
from ineq.errors import IneqError
from ineq.execution.measurement import Measurement
from ineq.execution.report_builder import build_report


def run_check(options: Options) -> int:
    """Run the check, print the report or the error, and return the exit status."""
    try:
        with terminal.reserve_stdout() as stdout, distributed.join_process_group() as group:
            try:
                return _run_in_group(options, group, stdout)
            except IneqError as error:  # Raised on every rank, so only rank 0 prints it.
                if group.is_main:
                    terminal.print_error(error, options.traceback)
    except (Exception, SystemExit) as error:
        terminal.print_error(error, options.traceback)
    return EXIT_ERROR


def _run_in_group(options: Options, group: distributed.ProcessGroup, stdout: TextIO) -> int:
    validate_options(options)
    plot_path = options.plot if group.is_main else None
    group.run_step(lambda: plot_output.check_writable(plot_path) if plot_path else None)
    task = group.run_step(lambda: prepare_task(options))
    group.check_ranks_agree(task.model.module, len(task.x))
    # Print the assumptions before measuring, so that the user can interrupt if one is wrong.
    stream = sys.stderr if options.json else stdout
    group.run_step(lambda: terminal.print_notes(stream, task.notes) if group.is_main else None)
    result = group.measure_shards(len(task.x), task.measure_samples)
    status = group.run_step(
        lambda: _write_report(result, options, stdout) if result else EXIT_ERROR
    )
    return group.all_gather(status)[0]


def _write_report(measurement: Measurement, options: Options, stdout: TextIO) -> int:
    report = build_report(measurement)
    if options.json:
        print(json.dumps(report.to_dict(), allow_nan=False), file=stdout, flush=True)
    else:
        terminal.print_report(stdout, report)
    if options.plot:
        plot_output.write_plot(report, options.plot)
    return EXIT_STATUS_BY_VERDICT[report.verdict]
