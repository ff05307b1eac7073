"""What a restart keeps: the operator's deploys, default versions, removals and sizes.

`file.py` reads and writes it, `restoring.py` applies it at the start, and `keeper.py` records each
change while the server runs.
"""
