#!/usr/bin/env bash
# Simulates the cells of "Large models" in docs/internals/simulator.md, and prints a row for each.
# Usage: scripts/split_study.sh conversation_trace.jsonl [FOLDER]
# FOLDER keeps the results, and the runs from which a second call goes on. A variable below may name a config.json.
set -euo pipefail

trace=${1:?give the conversation trace of Mooncake}
folder=${2:-split-study}
declare -A models=(
    [deepseek-v3]=${DEEPSEEK_V3:-deepseek-ai/DeepSeek-V3}
    [qwen3-235b]=${QWEN3_235B:-Qwen/Qwen3-235B-A22B-FP8}
    [gpt-oss-120b]=${GPT_OSS_120B:-openai/gpt-oss-120b}
    [qwen3-32b]=${QWEN3_32B:-Qwen/Qwen3-32B}
)
# Both loads have prompts beyond Qwen3's own 40,960 tokens.
yarn='{"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}'

mkdir -p "$folder"
while read -r model load gpus gap_ms; do
    options=(--model "${models[$model]}" --gpus "$gpus" --itl-slo-ms "$gap_ms")
    [[ $model == qwen3* ]] && options+=(--hf-overrides "$yarn")
    if [[ $load == mooncake ]]; then
        options+=("$trace")
    else
        options+=(--input-len 64000 --output-len 400 --prefix-len 57856 --prefixes 4)
    fi
    echo "$model"
    kvrelay plan study "${options[@]}" --ttft-slo-ms 5000 --requests 640 --length 0.5 --block-size 512 \
        --precision 1.02 --no-least-loaded --cache "$folder/runs" -o "$folder/$model-$load-$gpus-$gap_ms.json"
done <<'CELLS'
deepseek-v3 mooncake 64 50
qwen3-235b mooncake 32 20
gpt-oss-120b mooncake 16 10
qwen3-32b mooncake 16 50
deepseek-v3 long 64 25
qwen3-235b long 32 50
gpt-oss-120b long 16 50
qwen3-32b long 64 10
deepseek-v3 mooncake 32 25
qwen3-235b mooncake 16 50
gpt-oss-120b long 32 10
qwen3-32b mooncake 32 15
deepseek-v3 long 32 50
qwen3-235b long 64 20
qwen3-32b long 16 50
CELLS
