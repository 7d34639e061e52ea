"""Conditions, watches and diagnoses: functions of recorded rows. Nothing here imports torch."""
