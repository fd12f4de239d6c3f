"""Events and state as rows, and back. Nothing here does I/O."""
