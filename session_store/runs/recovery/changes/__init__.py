"""Tracks what each step changes, so that a recovery can make those changes again without running it."""
