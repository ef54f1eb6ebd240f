version: 1
about: The same with the other statistic and weight, on 35 of the grid's 150 cells.
tasks: [superni-242, superni-274, superni-1447]
models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - HuggingFaceTB/SmolLM2-360M-Instruct
amplify:
  methods: [final-word]
  statistic: abs-sum
  weight: up
  ps: [0.05, 0.1, 0.2, 0.3, 0.5]
  alphas: [1.1, 1.2, 1.3, 1.5, 1.7, 2.0, 2.5]
  search: race
  reading: free
  train: 24
  test: 50
