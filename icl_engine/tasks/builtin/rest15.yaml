version: 1
about: "SemEval-2015 Task 12, restaurants: Pontiki et al. 2015."
kind: spans
instruction: List every aspect term in the sentence with the writer's sentiment towards it.
format: semeval
files:
  train: semeval15/ABSA-15_Restaurants_Train_Final.xml
  test: semeval15/ABSA15_Restaurants_Test.xml
hub:
  path: Yaxin/SemEval2015Task12Raw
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
