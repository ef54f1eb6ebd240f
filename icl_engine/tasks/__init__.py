"""Task files, data readers, prompts and the choice of demonstrations."""
