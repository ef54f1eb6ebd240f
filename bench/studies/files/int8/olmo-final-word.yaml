version: 1
about: The amplification paper's method in a second family of models, on 16 of the grid's 150 cells.
tasks: [superni-242, superni-274, superni-1447]
models: [allenai/OLMo-2-0425-1B-Instruct]
amplify:
  methods: [final-word]
  ps: [0.05, 0.1, 0.25, 0.5]
  alphas: [1.1, 1.3, 1.7, 2.5]
  search: race
  screen: false
  reading: free
  train: 24
  test: 30
