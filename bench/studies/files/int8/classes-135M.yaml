version: 1
about: Retrieved demonstrations, and those of the query's own class and of the others.
tasks: [sst2, ag-news, trec]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
decompose:
  demos: [random, retrieval, homo-random, hetero-random]
  placement: turns
  seeds: [0, 1, 2, 3, 4, 5]
  test: 120
  train: 2000
