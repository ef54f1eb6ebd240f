version: 1
about: "Hate Speech 18: de Gibert et al. 2018. Holds offensive text."
kind: labels
instruction: Decide whether the sentence is hate speech.
format: hate-speech18
files: {train: hate_speech18/annotations_metadata.csv, delimiter: ","}
hub: {path: tasksource/hate_speech18}
skip: [relation, idk/skip]
input: {Sentence: text}
answer: {Label: label}
test_size: 1000
labels:
  hate:
    synonyms: [hate speech, hate-speech, hate_speech, hateful]
    replies: "yes"
  non-hate:
    values: noHate
    formats: [non hate]
    synonyms: [nonhate, nohate, not_hate, non_hate, hate-free]
    replies: "no"
