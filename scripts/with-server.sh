#!/usr/bin/env bash
# with-server.sh ARCHIVES COMMAND: runs COMMAND beside a server, and stops that however it ends.

finish() {
  status=$?
  trap '' INT TERM HUP
  if [ "$status" -ne 0 ] && [ "$status" -ne 130 ]; then
    echo "The end of logs/console.log:" >&2
    tail -n 30 logs/console.log >&2
  fi
  make stop
  exit "$status"
}
trap finish EXIT
trap 'exit 130' INT TERM HUP

make start MODELS="$1" && bash -c "$2"
