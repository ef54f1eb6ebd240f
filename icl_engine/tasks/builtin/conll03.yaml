version: 1
about: "CoNLL-2003 named entities: Tjong Kim Sang and De Meulder 2003."
kind: spans
instruction: List every named entity in the sentence with its type.
format: conll
files: {train: conll2003/eng.train, test: conll2003/eng.testb}
hub: {path: eriktks/conll2003, revision: refs/convert/parquet, test: test}
input: {Sentence: text}
answer: {Entities: pairs}
labels:
  person: {values: PER, synonyms: [per, persons, people, person name, name]}
  location: {values: LOC, synonyms: [loc, locations, place, country, city, state, region, gpe]}
  organization: {values: ORG, synonyms: [org, organizations, organisation, company, team, sports team]}
  miscellaneous: {values: MISC, synonyms: [misc, nationality]}
