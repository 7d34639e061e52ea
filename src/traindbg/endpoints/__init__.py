"""Named, bounded queues between the job's thread and everything slow."""
