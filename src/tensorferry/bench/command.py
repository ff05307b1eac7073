"""Runs bench with checked options, and prints its report."""

from __future__ import annotations

import json
import signal
import sys

from tensorferry.bench import running
from tensorferry.bench.options import Options
from tensorferry.bench.progress import Progress
from tensorferry.bench.report import plain, svg, text
from tensorferry.bench.report.contents import Report
from tensorferry.errors import Error, printable
from tensorferry.packages import importing_model_side


def run(options: Options) -> int:
    """Returns the exit status."""
    report, progress, status = Report(options, options.name, options.version), Progress(), 0
    try:
        _measure(options, report, progress)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except SystemExit:  # the command turns SIGTERM into SystemExit
        status = 128 + signal.SIGTERM
    except ModuleNotFoundError as error:  # its message says what to install
        raise Error(str(error)) from None
    finally:
        progress.clear()
    report.was_interrupted = status != 0
    if options.json:
        print(json.dumps(plain.to_plain(report), indent=2))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.page(report, encoding).encode(encoding, "backslashreplace").decode(encoding))
    if options.chart and any(result.calls for result in report.results):
        try:
            options.chart.write_text(svg.chart(report), encoding="utf-8")
        except OSError as error:
            raise Error(f"cannot write {printable(str(options.chart))}: {error.strerror}") from None
        progress.say(f"Saved {options.chart}")
    elif options.chart:
        progress.say(f"No call succeeded, so {options.chart} was not written")
    return status or int(report.has_failed)


def _measure(options: Options, report: Report, progress: Progress) -> None:
    if options.archive is None:
        running.measure(options, report, progress)
        return
    with importing_model_side("serving an archive"):
        from tensorferry.bench.tuning import tune
    tune(options.archive, options, report, progress)
