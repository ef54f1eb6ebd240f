version: 1
about: Demonstrations beside a detailed instruction, and with wrong labels.
tasks: [sst2, ag-news, trec]
models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - HuggingFaceTB/SmolLM2-360M-Instruct
  - HuggingFaceTB/SmolLM2-1.7B-Instruct
decompose:
  settings: [zero-shot, di, di+icl, wrong-labels]
  placement: turns
  seeds: [0, 1, 2]
  test: 60
  train: 2000
