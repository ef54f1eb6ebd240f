"""The tables and charts of a report in the forms that a paper needs: LaTeX and PDF."""
