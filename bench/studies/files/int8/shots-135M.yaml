version: 1
about: Five demonstrations beside fifteen.
tasks: [sst2, ag-news, trec]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
decompose:
  shots: [5, 15]
  placement: turns
  seeds: [0, 1, 2, 3, 4, 5]
  test: 120
  train: 2000
