"""A finished run put to use: predictions for new texts, their confidence, and export."""
