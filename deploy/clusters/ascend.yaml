# yaml-language-server: $schema=../cluster.schema.json
# Eight Ascend NPUs on a Ray cluster whose hosts have CANN and torch_npu. It has not run on that hardware.
#   KVRELAY_CLUSTER_TOKEN=... kvrelay serve --config deploy/clusters/ascend.yaml
version: 1
model: Qwen/Qwen3-8B
device: npu
dtype: bfloat16
block_size: 128
max_model_len: 16384

ray_address: auto
host: 0.0.0.0
port_range: 20000-20099

prompt_nodes: 3
decode_nodes: 5
pools:
  prompt:
    resources: {NPU: 1, CPU: 4}
  decode:
    resources: {NPU: 1, CPU: 4}
