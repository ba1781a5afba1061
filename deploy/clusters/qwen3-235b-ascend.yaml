# yaml-language-server: $schema=../cluster.schema.json
# Qwen3-235B on four hosts of eight Ascend NPUs with 64 GB, on Ray. The hosts need CANN and torch_npu.
# It has not run on that hardware: see docs/guides/layouts.md.
#   KVRELAY_CLUSTER_TOKEN=... kvrelay serve --config deploy/clusters/qwen3-235b-ascend.yaml
version: 1
model: Qwen/Qwen3-235B-A22B
device: npu
dtype: bfloat16
block_size: 128
max_model_len: 32768
ttft_slo_ms: 5000
itl_slo_ms: 80

ray_address: auto
detach: true
host: 0.0.0.0
port_range: 20000-20099

# The model has four KV heads, so more tensor-parallel ranks would only repeat them.
tensor_parallel_size: 4
enable_expert_parallel: true
nnodes: 2

prompt_nodes: 1
prompt_pipeline_parallel_size: 4

decode_nodes: 1
decode_data_parallel_size: 4

pools:
  prompt:
    resources: {CPU: 4}
    max_num_seqs: 32
  decode:
    resources: {CPU: 4}
    max_num_seqs: 96  # in each replica
    max_num_batched_tokens: 1024
