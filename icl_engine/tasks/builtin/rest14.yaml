version: 1
about: "SemEval-2014 Task 4, restaurants: Pontiki et al. 2014."
kind: spans
instruction: List every aspect term in the sentence with the writer's sentiment towards it.
format: semeval
files:
  train: semeval14/Restaurants_Train_v2.xml
  test: semeval14/Restaurants_Test_Gold.xml
hub:
  path: alexcadillon/SemEval2014Task4
  revision: refs/convert/parquet
  data_files: {train: restaurants/train/*.parquet, test: restaurants/test/*.parquet}
  test: test
input: {Sentence: text}
answer: {Label: pairs}
layout: by-span
labels:
  positive: {synonyms: [pos, positive sentiment, very positive, slightly positive]}
  negative: {synonyms: [neg, negative sentiment, very negative, slightly negative]}
  neutral: {synonyms: [neutral sentiment]}
  conflict: {synonyms: [mixed, conflicting]}
