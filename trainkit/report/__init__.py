"""Views of findings and run folders: for the terminal, as HTML and as plots."""
