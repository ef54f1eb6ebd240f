version: 1
about: What random and retrieved demonstrations buy on the nine classification tasks.
tasks: [sst2, wnli, rte, medq, mrpc, tweet-hate, hate18, ag-news, trec]
models: [HuggingFaceTB/SmolLM2-360M-Instruct]
decompose:
  demos: [random, retrieval]
  placement: system
  seeds: [0]
  test: 100
  train: 2000
