version: 1
about: "Short reviews of everyday things, written and labelled by a language model."
kind: labels
instruction: Classify the sentiment of the review.
files: {train: sample-train.csv, test: sample-test.csv, delimiter: ","}
input: {Review: text}
answer: {Label: label}
labels:
  negative: {synonyms: [negatively, negativity, unfavorable, unfavourable]}
  positive: {synonyms: [positively, positivity, favorable, favourable]}
