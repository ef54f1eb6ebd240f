version: 1
about: The same with the other statistic and weight.
tasks: [superni-242, superni-274, superni-1447]
models: [HuggingFaceTB/SmolLM2-1.7B-Instruct]
amplify:
  methods: [final-word]
  statistic: abs-sum
  weight: up
  ps: [0.05, 0.1, 0.25, 0.5]
  alphas: [1.1, 1.3, 1.7, 2.5]
  search: race
  reading: free
  train: 24
  test: 30
