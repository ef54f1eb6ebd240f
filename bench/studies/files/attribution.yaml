version: 1
about: Signed attribution on its own grid.
tasks: [superni-242, superni-274, superni-1447]
models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - HuggingFaceTB/SmolLM2-360M-Instruct
amplify:
  methods: [attribution]
  search: race
  reading: free
  train: 24
  test: 50
