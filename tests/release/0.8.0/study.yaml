version: 1
about: Every part of a study.
tasks: [films.yaml]
models: [./speaker]
amplify: {methods: [attribution], shots: 2, seeds: [0, 1], train: all, ps: [0.4], alphas: [2.0], search: full}
decompose: {settings: [icl, di], shots: [1, 2], seeds: [0], placement: system, max_new_tokens: 8}
paper:
  title: A paper
  tables:
    - {source: Table 1, measure: accuracy, columns: [films, mean], percent: {Big: {zero-shot: [12.3, 12.3]}}}
