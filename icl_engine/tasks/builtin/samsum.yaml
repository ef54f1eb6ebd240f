version: 1
about: "SAMSum: Gliwa et al. 2019."
kind: generation
instruction: Write a short summary of the dialogue.
files: {train: samsum/samsum-validation.csv, test: samsum/samsum-test.csv, delimiter: ","}
hub: {path: knkarthick/samsum, test: test}
input: {Text: dialogue}
answer: {Summary: summary}
metric: rouge-l
