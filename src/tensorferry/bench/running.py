"""Measures a model on a server that is running already."""

from __future__ import annotations

import functools

from tensorferry.bench.load import Meter
from tensorferry.bench.options import Options
from tensorferry.bench.progress import Progress
from tensorferry.bench.report.contents import Report
from tensorferry.bench.requests import examples, workload
from tensorferry.bench.results import Load
from tensorferry.client.blocking import Client
from tensorferry.client.grpc.auth import is_loopback

_CALLERS = 1, 4, 16
_IN_FLIGHT = 64  # at a fixed rate. A server's queue takes 100 by default


def asked_loads(options: Options) -> list[Load]:
    """The loads that --rate or --callers ask for. Empty if neither was given."""
    if options.rate:
        return [
            Load(options.callers[0] if options.callers else _IN_FLIGHT, r) for r in options.rate
        ]
    return [Load(callers) for callers in options.callers]


def measure(options: Options, report: Report, progress: Progress) -> None:
    name, server_name = options.name, options.server_name
    report.address, report.is_local = options.address, is_loopback(options.address)
    meter = Meter(options.seconds, options.warmup, progress, report.results)
    progress.step(f"Calling {name} at {options.address} ...")
    with Client(
        options.address,
        key_file=options.key_file,
        credentials=options.ca_file,
        certificate=options.certificate,
        options={"grpc.ssl_target_name_override": server_name} if server_name else {},
        **options.client_options(),
    ) as client:
        find = functools.partial(examples.of_running_model, options.address, name, options.version)
        report.workload = workload.choose(client, name, options, find)
        send = functools.partial(report.workload.send, client)
        loads = asked_loads(options) or [Load(callers) for callers in _CALLERS]
        for load in loads:
            if not meter.measure(send, load, options.timeout).calls and load != loads[-1]:
                report.notes.append(f"no call succeeded at {load}, so the rest was not measured")
                return
