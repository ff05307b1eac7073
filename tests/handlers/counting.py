"""Knows nothing of tensorferry. One request that is not a number fails its whole batch."""

import os

batches_seen = 0


def handle(data, context):
    global batches_seen
    if data is None:
        return None
    batches_seen += 1
    return [
        {"double": 2 * int(row["data"]), "batches": batches_seen, "pid": os.getpid()}
        for row in data
    ]
