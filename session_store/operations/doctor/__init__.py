"""Checks a store: its catalog in `catalog`, each session in `events` and `rows`, and the rest in `checkup`."""
