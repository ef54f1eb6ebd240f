version: 1
about: What five random demonstrations buy on the nine tasks, in a second family of models.
tasks: [sst2, wnli, rte, medq, mrpc, tweet-hate, hate18, ag-news, trec]
models: [allenai/OLMo-2-0425-1B-Instruct]
decompose:
  settings: [zero-shot, icl]
  reading: [free, ranked]
  placement: turns
  seeds: [0, 1, 2]
  test: 60
  train: 2000
