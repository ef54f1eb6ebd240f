version: 1
about: Demonstrations of the classes that the query does not have.
tasks: [sst2, ag-news, trec]
models: [HuggingFaceTB/SmolLM2-360M-Instruct]
decompose:
  demos: [random, hetero-random]
  placement: turns
  seeds: [0, 1, 2]
  test: 60
  train: 2000
