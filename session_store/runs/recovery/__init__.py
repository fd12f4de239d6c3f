"""The journal of a run's finished steps, from which a later attempt goes on exactly."""
