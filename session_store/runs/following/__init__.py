"""Gives clients a session's events as they are stored or streamed, on any replica."""
