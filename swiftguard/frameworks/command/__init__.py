"""The syntax of a command, which knows no trainer."""
