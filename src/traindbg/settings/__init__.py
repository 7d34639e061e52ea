"""How a job is watched: the settings, where they come from, and which tensors are dumped."""
