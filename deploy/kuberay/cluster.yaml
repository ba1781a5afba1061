# yaml-language-server: $schema=../cluster.schema.json
version: 1
model: Qwen/Qwen3-8B
device: cuda
max_model_len: 32768

ray_address: auto
host: 0.0.0.0
port_range: 20000-20099
drain_seconds: 120  # keep it below the pods' terminationGracePeriodSeconds
log_format: json

prompt_nodes: 1
decode_nodes: 3
pools:
  prompt:
    resources: {GPU: 1, CPU: 4}
    max_num_batched_tokens: 16384
  decode:
    resources: {GPU: 1, CPU: 4}
