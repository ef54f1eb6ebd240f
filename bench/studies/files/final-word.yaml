version: 1
about: The amplification paper's method on its whole grid, and on the tasks of its Figure 2.
tasks: [superni-242, superni-274, superni-1447]
models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - HuggingFaceTB/SmolLM2-360M-Instruct
amplify:
  methods: [final-word]
  search: race
  reading: free
  train: 24
  test: 50
