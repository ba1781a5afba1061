#!/usr/bin/env bash
# Generates Python from the .proto files into the folder $1 (default: proto).
#
# Generated code refuses a runtime older than its generator, so the generator is pinned to an old
# release. That release needs an old protobuf too, which is why it has an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=.venv-protoc
if [ ! -e "$tools/installed" ]; then
  "${PYTHON:-python3}" -m venv "$tools"
  "$tools/bin/pip" install --quiet grpcio-tools==1.76.0
  touch "$tools/installed"
fi
out=${1:-proto}
"$tools/bin/python" -m grpc_tools.protoc -I proto \
  --python_out="$out" --pyi_out="$out" --grpc_python_out="$out" proto/kvrelay_proto/v1/*.proto
rm "$out/kvrelay_proto/v1/common_pb2_grpc.py" # it has no service
