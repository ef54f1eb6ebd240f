version: 1
about: Five demonstrations beside fifteen.
tasks: [sst2, ag-news, trec]
models: [HuggingFaceTB/SmolLM2-360M-Instruct]
decompose:
  shots: [5, 15]
  placement: turns
  seeds: [0, 1, 2]
  test: 60
  train: 2000
