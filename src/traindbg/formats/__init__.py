"""Other tools' files, read as runs."""
