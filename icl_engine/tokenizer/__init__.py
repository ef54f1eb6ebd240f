"""From prompts to token ids and back: tokenizer files, chat templates, plain prompts and stop texts."""
