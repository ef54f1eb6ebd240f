version: 1
about: "SST-2: Socher et al. 2013, as in GLUE (Wang et al. 2019)."
kind: labels
instruction: Classify the sentiment of the sentence.
files: {train: sst2/train.tsv, test: sst2/dev.tsv, delimiter: "\t", quoting: false}
hub: {path: nyu-mll/glue, name: sst2, test: validation}
input: {Sentence: sentence}
answer: {Label: label}
labels:
  negative: {values: 0, synonyms: [negatively, negativity, unfavorable, unfavourable]}
  positive: {values: 1, synonyms: [positively, positivity, favorable, favourable]}
