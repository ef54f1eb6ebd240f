version: 1
about: "WNLI: Levesque et al. 2012, as in GLUE (Wang et al. 2019)."
kind: labels
instruction: Decide whether the premise entails the hypothesis.
files: {train: wnli/train.tsv, test: wnli/dev.tsv, delimiter: "\t", quoting: false}
hub: {path: nyu-mll/glue, name: wnli, test: validation}
input: {Premise: sentence1, Hypothesis: sentence2}
answer: {Label: label}
labels:
  entailment:
    values: 1
    formats: [entail, entails, entailed]
    synonyms: [implies, implied, follows from]
    replies: "yes"
  non-entailment:
    values: [0, not_entailment]
    formats: [non entailment, not entailment, not_entailment, not entail, not entailed, "doesn't entail"]
    synonyms: [nonentailment, entailment failure, contradiction, contradicts]
    replies: "no"
