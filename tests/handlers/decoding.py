"""A handler that is no TensorHandler, and only calls decode and encode."""

import os

import tensorferry

requests_seen = 0


def handle(data, context):
    global requests_seen
    requests_seen += len(data or [])
    values = [tensorferry.decode(row["data"]) for row in data or []]
    return [tensorferry.encode((value, os.getpid(), requests_seen)) for value in values]
