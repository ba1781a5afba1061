# yaml-language-server: $schema=../cluster.schema.json
# kvrelay serve --config deploy/clusters/laptop.yaml
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
prompt_nodes: 1
decode_nodes: 1
split: always  # so that short prompts are handed over too
kv_blocks: 512
max_model_len: 4096
