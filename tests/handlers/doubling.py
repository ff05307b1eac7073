"""Knows nothing of tensorferry. It takes the rows that one of TorchServe's envelopes gives it."""

import numpy as np


def handle(rows, context):
    if rows is None:
        return None
    rows = [row["data"] if isinstance(row, dict) else row for row in rows]
    doubled = np.array(rows, np.float32) * 2
    # Only KServe's second envelope sets this, and only it takes arrays.
    return list(doubled) if hasattr(context, "input_request_id") else doubled.tolist()
