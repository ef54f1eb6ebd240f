version: 1
about: Right and wrong labels, with more rows and draws.
tasks: [sst2, ag-news, trec]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
decompose:
  settings: [zero-shot, icl, wrong-labels]
  placement: turns
  seeds: [0, 1, 2, 3, 4, 5]
  test: 120
  train: 2000
