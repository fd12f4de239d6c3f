"""The commands. They put the work of `passes` in order, and move the upgrade from one phase to the next."""
