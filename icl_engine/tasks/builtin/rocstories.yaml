version: 1
about: "ROCStories and the Story Cloze Test: Mostafazadeh et al. 2016."
kind: generation
instruction: Continue the story to a sensible end.
format: stories
files:
  train: rocstories/cloze_test_val__spring2016_cloze_test_ALL_val.csv
  test: rocstories/cloze_test_spring2016-test.csv
  delimiter: ","
hub: {path: mintujupally/ROCStories, test: test}
input: {Incomplete Story: sentence1}
answer: {Story Ending: [sentence2, sentence3, sentence4, sentence5]}
test_size: 500
metric: bleu-2
