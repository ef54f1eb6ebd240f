version: 1
about: Eight demonstrations from a pool of 200, chosen in five ways.
tasks: [sst2, trec, ag-news, banking77]
models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - HuggingFaceTB/SmolLM2-360M-Instruct
decompose:
  demos: [random, selected, retrieval, retrieval-reused, clustered]
  shots: 8
  placement: turns
  seeds: [0, 1, 2]
  test: 200
  train: 200
