"""Questions to humans, and the record of their answers."""
