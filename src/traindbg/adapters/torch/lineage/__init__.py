"""Notes what only torch can tell of how a job was made."""
