# yaml-language-server: $schema=../cluster.schema.json
# Sixteen GPUs on a Ray cluster. On Ray's head:
#   export KVRELAY_CLUSTER_TOKEN=... KVRELAY_API_KEY=... KVRELAY_ADMIN_KEY=...
#   kvrelay serve --config deploy/clusters/several-hosts.yaml
version: 1
model: Qwen/Qwen3-8B
revision: main  # every node gets the commit that this is at the start
device: cuda
max_model_len: 32768

ray_address: auto
detach: true
host: 0.0.0.0
coordinators: 2  # on ports 8000 and 50051 of the head, and 8001 and 50052 of another host
port_range: 20000-20099

prompt_nodes: 6
decode_nodes: 10
pools:
  prompt:
    resources: {GPU: 1, CPU: 4}
    max_num_batched_tokens: 16384
  decode:
    resources: {GPU: 1, CPU: 4}
    max_num_seqs: 256
