"""Tries stored sessions against today's agent code, in memory, before a deploy."""

from session_store.replay.agents import Agent
from session_store.replay.commands import assert_replays, assert_resumes, check_resume, replay
from session_store.replay.report import DeployReport, Group, Result, Verdict
from session_store.replay.sources import Source

__all__ = [
    "Agent",
    "DeployReport",
    "Group",
    "Result",
    "Source",
    "Verdict",
    "assert_replays",
    "assert_resumes",
    "check_resume",
    "replay",
]
