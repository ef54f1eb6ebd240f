version: 1
about: Retrieved demonstrations, and those of the query's own class.
tasks: [sst2, ag-news, trec]
models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - HuggingFaceTB/SmolLM2-360M-Instruct
  - HuggingFaceTB/SmolLM2-1.7B-Instruct
decompose:
  demos: [retrieval, homo-random]
  placement: turns
  seeds: [0, 1, 2]
  test: 60
  train: 2000
