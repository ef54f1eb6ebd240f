"""Results as tables of text, the same for the terminal, a notebook and the page."""
