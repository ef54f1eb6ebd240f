version: 1
about: "TREC question types: Li and Roth 2002; Hovy et al. 2001."
kind: labels
instruction: Say which type of question this is.
format: trec
files: {train: trec/train_5500.label, test: trec/TREC_10.label, encoding: latin-1}
hub: {path: CogComp/trec, revision: refs/convert/parquet, test: test}
input: {Sentence: text}
answer: {Label: coarse_label}
labels:
  abbreviation: {values: ABBR, synonyms: [acronym, abbr]}
  entity: {values: ENTY, synonyms: [entities]}
  description and abstract concept:
    values: DESC
    formats: [description, abstract concept]
    synonyms: [definition, descriptive]
  human being: {values: HUM, formats: [human], synonyms: [person, biographical]}
  location: {values: LOC, synonyms: [place, geography, geographic, geographical]}
  numerical value:
    values: NUM
    formats: [numeric value, numerical, numeric]
    synonyms: [number, quantity, quantitative]
