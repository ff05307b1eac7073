#!/bin/sh
# Runs a command in a network namespace that has only loopback, as Ray looks for a way out.
# Where none can be made, it fails.
export TENSORFERRY_OFFLINE=1
# A test counts the attempts to get out, and ONNX Runtime would make some from pytest itself.
export ORT_DISABLE_TELEMETRY=1
exec unshare --user --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
