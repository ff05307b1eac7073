"""The native server's front: one asyncio process, which never imports torch.

A connection comes in through `listeners`, and on the gRPC port through `port`. Its protocol makes a
`Job` of each call, `models` finds the job's `Version`, and that queues it for one of its `workers`.
"""
