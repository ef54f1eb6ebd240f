version: 1
about: What five random demonstrations buy on the decomposition paper's nine tasks.
tasks: [sst2, wnli, rte, medq, mrpc, tweet-hate, hate18, ag-news, trec]
models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - HuggingFaceTB/SmolLM2-360M-Instruct
  - HuggingFaceTB/SmolLM2-1.7B-Instruct
decompose:
  settings: [zero-shot, icl]
  reading: [free, ranked]
  placement: turns
  seeds: [0, 1, 2]
  test: 60
  train: 2000
