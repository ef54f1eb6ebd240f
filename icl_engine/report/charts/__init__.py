"""The charts of a report, drawn with matplotlib as SVG."""
