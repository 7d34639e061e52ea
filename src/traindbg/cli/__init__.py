"""The commands. One file each, with no logic of their own."""
