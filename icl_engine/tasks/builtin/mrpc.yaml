version: 1
about: "MRPC: Dolan and Brockett 2005, as in GLUE (Wang et al. 2019)."
kind: labels
instruction: Decide whether the two sentences are equivalent in meaning.
files: {train: mrpc/train.tsv, test: mrpc/dev.tsv, delimiter: "\t", quoting: false}
hub:
  path: nyu-mll/glue
  name: mrpc
  test: validation
  input: {Sentence 1: sentence1, Sentence 2: sentence2}
  answer: label
input: {Sentence 1: "#1 String", Sentence 2: "#2 String"}
answer: {Label: Quality}
labels:
  equivalent:
    values: 1
    synonyms: [equivalence, paraphrases, same meaning]
    replies: "yes"
  non-equivalent:
    values: [0, not_equivalent]
    formats: [non equivalent, not equivalent, not_equivalent]
    synonyms: [nonequivalent, inequivalent, different meaning, different meanings]
    replies: "no"
