"""The console of `traindbg attach`."""
