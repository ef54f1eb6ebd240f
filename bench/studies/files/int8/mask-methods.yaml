version: 1
about: The amplification paper's three ways to score neurons, on 16 of the grid's 150 cells.
tasks: [superni-242, superni-274, superni-1447]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
amplify:
  methods: [final-word, cgvst, lape]
  ps: [0.05, 0.1, 0.25, 0.5]
  alphas: [1.1, 1.3, 1.7, 2.5]
  search: race
  screen: false
  reading: free
  train: 24
  test: 100
