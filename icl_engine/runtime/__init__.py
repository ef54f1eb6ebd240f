"""Prompts in, tokens out: the prefix tree, KV memory, batching and sampling."""
