# Sized by `kvrelay plan`.
version: 1
model: tiny-llama
prompt_nodes: 0
decode_nodes: 1
split: never
dtype: float32
ttft_slo_ms: 2000.0
itl_slo_ms: 200.0
max_model_len: 2048
max_num_seqs: 64
max_num_batched_tokens: 512
