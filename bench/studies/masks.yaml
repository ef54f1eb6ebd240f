version: 1
about: Masks beside five demonstrations, from 48 training rows.
tasks: [sst2, trec, ag-news, superni-274, superni-403, superni-1447]
models: [HuggingFaceTB/SmolLM2-135M-Instruct]
amplify:
  methods: [tuned, distilled]
  seeds: [0, 1, 2]
  test: 100
