version: 1
about: Signed attribution on the largest model, on 12 of its grid's 56 cells.
tasks: [superni-242, superni-274, superni-1447]
models: [HuggingFaceTB/SmolLM2-1.7B-Instruct]
amplify:
  methods: [attribution]
  ps: [0.02, 0.05, 0.2]
  alphas: [1.05, 1.11, 1.2, 1.5]
  search: race
  reading: free
  train: 24
  test: 30
