version: 1
about: Accuracy from 1 to 200 shots. Each set of demonstrations begins the next, so the sets share their prefixes.
tasks: [sst2, trec, banking77]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
decompose:
  shots: [1, 2, 5, 10, 25, 50, 100, 200]
  placement: turns
  seeds: [0, 1, 2]
  test: 100
