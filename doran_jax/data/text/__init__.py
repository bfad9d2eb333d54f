"""Text: from rows of a table to packed tokens."""
