version: 1
about: "SemEval-2014 Task 4, laptops: Pontiki et al. 2014."
kind: spans
instruction: List every aspect term in the sentence with the writer's sentiment towards it.
format: semeval
files:
  train: semeval14/Laptop_Train_v2.xml
  test: semeval14/Laptops_Test_Gold.xml
hub:
  path: alexcadillon/SemEval2014Task4
  revision: refs/convert/parquet
  data_files: {train: laptops/train/*.parquet, test: laptops/test/*.parquet}
  test: test
input: {Sentence: text}
answer: {Label: pairs}
layout: by-span
labels:
  positive: {synonyms: [pos, positive sentiment, very positive, slightly positive]}
  negative: {synonyms: [neg, negative sentiment, very negative, slightly negative]}
  neutral: {synonyms: [neutral sentiment]}
  conflict: {synonyms: [mixed, conflicting]}
