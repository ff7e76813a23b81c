"""From what users bring to checked, encoded and split rows."""
