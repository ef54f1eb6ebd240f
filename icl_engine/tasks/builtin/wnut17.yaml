version: 1
about: "WNUT 2017 emerging entities: Derczynski et al. 2017."
kind: spans
instruction: List every named entity in the sentence with its type.
format: conll
files: {train: wnut17/wnut17train.conll, test: wnut17/emerging.test.annotated}
hub: {path: leondz/wnut_17, revision: refs/convert/parquet, test: test}
input: {Sentence: text}
answer: {Entities: pairs}
labels:
  corporation: {synonyms: [corporations, company, business]}
  creative-work: {synonyms: [creative work, work of art, work_of_art, movie, film, song, book, tv show]}
  group: {synonyms: [groups, band, team, sports team]}
  location: {synonyms: [loc, locations, place, country, city, state, region, gpe]}
  person: {synonyms: [per, persons, people, person name, name]}
  product: {synonyms: [products]}
