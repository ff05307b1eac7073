"""A stock handler for `sequenceBatching`: it adds up the numbers of each sequence."""

import collections

totals = collections.Counter()


def handle(data, context):
    replies = []
    for index, row in enumerate(data or []):
        sequence = context.get_sequence_id(index)
        totals[sequence] += int(row["body"])
        replies.append(totals[sequence])
    return replies
