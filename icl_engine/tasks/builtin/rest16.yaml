version: 1
about: "SemEval-2016 Task 5, English restaurants: Pontiki et al. 2016."
kind: spans
instruction: List every aspect term in the sentence with the writer's sentiment towards it.
format: semeval
files:
  train: semeval16/ABSA16_Restaurants_Train_SB1_v2.xml
  test: semeval16/EN_REST_SB1_TEST.xml.gold
hub:
  path: Yaxin/SemEval2016Task5Raw
  revision: refs/convert/parquet
  data_files: {train: restaurants_english/train/*.parquet, test: restaurants_english/test/*.parquet}
  test: test
input: {Sentence: text}
answer: {Label: pairs}
layout: by-span
labels:
  positive: {synonyms: [pos, positive sentiment, very positive, slightly positive]}
  negative: {synonyms: [neg, negative sentiment, very negative, slightly negative]}
  neutral: {synonyms: [neutral sentiment]}
