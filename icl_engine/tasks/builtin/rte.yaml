version: 1
about: "RTE: Dagan et al. 2006, Bar-Haim et al. 2006, Giampiccolo et al. 2007, Bentivogli et al. 2009, as in GLUE."
kind: labels
instruction: Decide whether the premise entails the hypothesis.
files: {train: rte/train.tsv, test: rte/dev.tsv, delimiter: "\t", quoting: false}
hub: {path: nyu-mll/glue, name: rte, test: validation}
input: {Premise: sentence1, Hypothesis: sentence2}
answer: {Label: label}
labels:
  entailment:
    formats: [entail, entails, entailed]
    synonyms: [implies, implied, follows from]
    replies: "yes"
  non-entailment:
    values: not_entailment
    formats: [non entailment, not entailment, not_entailment, not entail, not entailed, "doesn't entail"]
    synonyms: [nonentailment, entailment failure, contradiction, contradicts]
    replies: "no"
