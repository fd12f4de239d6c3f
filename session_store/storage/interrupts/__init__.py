"""The index of questions that wait for a human, and the checks of their replies."""
