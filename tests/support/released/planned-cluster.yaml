# Sized by `kvrelay plan`.
# The model is a shape with random weights. Name your own, and remove load_format.
version: 1
model: llama-3.1-8b
load_format: dummy
prompt_nodes: 0
decode_nodes: 1
split: never
dtype: bfloat16
ttft_slo_ms: 2000.0
itl_slo_ms: 100.0
max_model_len: 131072
max_num_seqs: 256
max_num_batched_tokens: 8192
