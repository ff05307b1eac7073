#!/usr/bin/env bash
# Passes if `java` is version 17 or later. Otherwise installs conda-forge's into .java, if it can.
set -eu

version=$(java -version 2>&1 | sed -n 's/.* version "\([0-9]*\).*/\1/p') || true
[ "${version:-0}" -lt 17 ] || exit 0

for installer in micromamba conda; do
  if command -v "$installer" >/dev/null; then
    echo "TorchServe needs Java 17. Installing it into .java with $installer."
    exec "$installer" create --yes --quiet --prefix "$PWD/.java" \
      --override-channels --channel conda-forge openjdk=17
  fi
done

if command -v brew >/dev/null; then
  line="brew install openjdk@17 && brew link --force openjdk@17"
elif command -v dnf >/dev/null; then
  line="sudo dnf install java-17-openjdk-headless"
else
  line="sudo apt-get install openjdk-17-jre-headless"
fi
echo "TorchServe needs Java 17. Install it with: $line" >&2
exit 1
