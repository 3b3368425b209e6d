"""Watch a process for the lines that leak."""
