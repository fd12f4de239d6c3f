"""Replays the turns of a conversation, and judges each."""
