#!/bin/sh
# Runs a command in a network namespace that has only loopback, as Ray looks for a way out.
# Where none can be made, it runs nothing and says so.
set -eu

own_network="unshare --user --map-root-user --net"
if ! why=$($own_network ip link set lo up 2>&1); then
  echo "Skipped, as no network namespace can be made here ($why): $*" >&2
  exit 0
fi
export TENSORFERRY_OFFLINE=1
exec $own_network sh -c 'ip link set lo up && exec "$@"' sh "$@"
