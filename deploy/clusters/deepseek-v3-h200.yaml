# yaml-language-server: $schema=../cluster.schema.json
# DeepSeek-V3 on four hosts of eight H200s, on Ray. It has not run on that hardware: see docs/guides/layouts.md.
#   export KVRELAY_CLUSTER_TOKEN=... KVRELAY_API_KEY=... KVRELAY_ADMIN_KEY=...
#   kvrelay serve --config deploy/clusters/deepseek-v3-h200.yaml
version: 1
model: deepseek-ai/DeepSeek-V3
device: cuda
max_model_len: 65536
ttft_slo_ms: 5000
itl_slo_ms: 50

ray_address: auto
detach: true
host: 0.0.0.0
port_range: 20000-20099

enable_expert_parallel: true

# Each prompt node is one host. Its four stages work on four chunks of a long prompt at once.
prompt_nodes: 2
prompt_pipeline_parallel_size: 4
prompt_tensor_parallel_size: 2

# The decode node is two hosts. Each GPU has 16 of a layer's 256 experts, and the KV of its own requests.
decode_nodes: 1
decode_data_parallel_size: 16

pools:
  prompt:
    resources: {CPU: 4}
    max_num_seqs: 32
  decode:
    nnodes: 2
    resources: {CPU: 4}
    max_num_seqs: 64  # on each GPU
    max_num_batched_tokens: 1024
