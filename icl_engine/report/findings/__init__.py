"""Results in words. A sentence claims a difference only where the 95% interval excludes 0."""
