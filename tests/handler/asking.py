from tensorferry import decode
from tensorferry.protocol.failures import read_failure
from tensorferry.wire.encoder import Message


def outcome(reply):
    return read_failure(memoryview(reply)) or decode(reply)


def ask(worker, *values, **call):
    """Each request's value or error, from one batch."""
    return [outcome(r) for r in worker.batch(*(Message(v, call).to_bytes() for v in values))]
