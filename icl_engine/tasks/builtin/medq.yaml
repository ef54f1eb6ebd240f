version: 1
about: "Medical Question Pairs: McCreery et al. 2020."
kind: labels
instruction: Decide whether the two sentences are equivalent in meaning.
files:
  train: medical_question_pairs/mqp.csv
  columns: [dr_id, question_1, question_2, label]
  delimiter: ","
hub: {path: curaihealth/medical_questions_pairs}
input: {Sentence 1: question_1, Sentence 2: question_2}
answer: {Label: label}
test_size: 610
labels:
  equivalent:
    values: 1
    synonyms: [equivalence, paraphrases, same meaning]
    replies: "yes"
  non-equivalent:
    values: 0
    formats: [non equivalent, not equivalent, not_equivalent]
    synonyms: [nonequivalent, inequivalent, different meaning, different meanings]
    replies: "no"
