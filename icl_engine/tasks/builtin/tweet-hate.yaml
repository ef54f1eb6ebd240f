version: 1
about: "TweetEval, hate: Basile et al. 2019; Barbieri et al. 2020. Holds offensive text."
kind: labels
instruction: Decide whether the sentence is hate speech.
format: tweet-eval
files: {train: tweet_eval_hate/train_text.txt, test: tweet_eval_hate/test_text.txt}
hub: {path: cardiffnlp/tweet_eval, name: hate, test: test}
input: {Sentence: text}
answer: {Label: label}
test_size: 1000
labels:
  hate:
    values: 1
    synonyms: [hate speech, hate-speech, hate_speech, hateful]
    replies: "yes"
  non-hate:
    values: 0
    formats: [non hate]
    synonyms: [nonhate, nohate, not_hate, non_hate, hate-free]
    replies: "no"
