# yaml-language-server: $schema=../cluster.schema.json
# One host with eight GPUs, a node on each. It needs no Ray.
#   kvrelay serve --config deploy/clusters/eight-gpus.yaml
version: 1
model: Qwen/Qwen3-8B
device: cuda
prompt_nodes: 3
decode_nodes: 5
max_model_len: 32768
ttft_slo_ms: 1000
itl_slo_ms: 40
pools:
  prompt:
    max_num_batched_tokens: 16384
    max_num_seqs: 64
  decode:
    max_num_seqs: 256
