"""The one way from conditions to judged responses and rows of results."""
