"""Streams a completion with nothing but gRPC stubs, as a client in any language would.

    kvrelay serve HuggingFaceTB/SmolLM2-135M-Instruct
    python examples/grpc_stubs.py [HOST:GRPC_PORT]

The stubs are generated from proto/kvrelay_proto/v1/inference.proto.
"""

import sys

import grpc

from kvrelay_proto.v1 import inference_pb2, inference_pb2_grpc

with grpc.insecure_channel(sys.argv[1] if sys.argv[1:] else "127.0.0.1:50051") as channel:
    request = inference_pb2.GenerateRequest(
        prompt="The capital of France is", sampling=inference_pb2.Sampling(max_tokens=8, temperature=0)
    )
    for reply in inference_pb2_grpc.InferenceStub(channel).Generate(request):
        print(reply.text, end="", flush=True)
    print(f"\n{reply.usage.completion_tokens} tokens, finish reason: {reply.finish_reason}")
