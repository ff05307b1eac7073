"""Runs bench, and prints its report."""

from __future__ import annotations

import functools
import json
import os
import signal
import sys
from collections.abc import Sequence

from tensorferry.bench import workload
from tensorferry.bench.load import asked_loads, measure
from tensorferry.bench.options import client_options, parse
from tensorferry.bench.report import Report, say
from tensorferry.bench.results import Load
from tensorferry.client.blocking import Client
from tensorferry.client.loopback import is_loopback
from tensorferry.errors import Error, printable
from tensorferry.packages import importing_model_side


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    options = parse(arguments)
    load_average = os.getloadavg()[0] if hasattr(os, "getloadavg") else 0
    report = Report(options, options.name, options.version, load_average=load_average)
    status = 0
    try:
        if options.archive:
            with importing_model_side("serving an archive"):
                from tensorferry.bench.tuning import tune
            tune(report)
        else:
            _measure_running_model(report)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except SystemExit:  # the command turns SIGTERM into SystemExit
        status = 128 + signal.SIGTERM
    except ModuleNotFoundError as error:  # its message says what to install
        raise Error(str(error)) from None
    report.was_interrupted = status != 0
    text = json.dumps(report.to_plain(), indent=2) if options.json else report.to_text()
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    if options.chart:
        _save_chart(report)
    return status or int(report.has_failed)


def _measure_running_model(report: Report) -> None:
    options = report.options
    report.is_local = is_loopback(options.address)
    say(f"Calling {options.name} at {options.address} ...")
    channel = {"grpc.ssl_target_name_override": options.server_name} if options.server_name else {}
    with Client(
        options.address,
        key_file=options.key_file,
        credentials=options.ca_file,
        certificate=options.certificate,
        options=channel,
        **client_options(options),
    ) as client:
        send = functools.partial(workload.choose(client, report).send, client)
        loads = asked_loads(options) or [Load(1), Load(4), Load(16)]
        for load in loads:
            if not measure(report, send, load).calls and load != loads[-1]:
                report.notes.append(f"no call succeeded at {load}, so the rest was not measured")
                return


def _save_chart(report: Report) -> None:
    path = report.options.chart
    if not any(result.calls for result in report.results):
        say(f"No call succeeded, so {path} was not written")
        return
    from tensorferry.bench import chart  # matplotlib is an extra

    try:
        chart.save(report, path)
    except OSError as error:
        raise Error(f"cannot write {printable(str(path))}: {error.strerror}") from None
    say(f"Saved {path}")
