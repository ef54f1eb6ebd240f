version: 1
about: "AG News: Gulli; Zhang, Zhao and LeCun 2015."
kind: labels
instruction: Say which type of news the article is.
files:
  train: ag_news/train.csv
  test: ag_news/test.csv
  columns: [label, title, description]
  delimiter: ","
hub: {path: fancyzhx/ag_news, test: test, input: text}
input: {Sentence: [title, description]}
answer: {Label: label}
test_size: 1000
labels:
  world: {values: [1, World], synonyms: [international news, global news, foreign affairs]}
  sports: {values: [2, Sports], formats: [sport], synonyms: [athletics, sporting]}
  business: {values: [3, Business], synonyms: [finance, financial, economy, economic, economics]}
  science/technology:
    values: [4, Sci/Tech]
    formats: [science, technology, sci/tech]
    synonyms: [tech, scientific, technological]
