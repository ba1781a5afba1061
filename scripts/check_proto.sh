#!/usr/bin/env bash
# Fails if the committed Python is not what the .proto files generate.
set -euo pipefail
cd "$(dirname "$0")/.."
fresh=$(mktemp -d)
trap 'rm -r "$fresh"' EXIT
scripts/generate_proto.sh "$fresh"
if ! diff -r -x '*.proto' -x '__init__.py' -x __pycache__ "$fresh/kvrelay_proto/v1" proto/kvrelay_proto/v1 >/dev/null; then
  echo "The generated gRPC code is stale. Run 'make proto' and commit the result." >&2
  exit 1
fi
echo "The generated gRPC code is fresh."
