"""Tries stored sessions against today's agent code, in memory, before a deploy."""

from session_store.replay.commands import assert_replays, assert_resumes, check_resume, replay
from session_store.replay.report import DeployReport, Group, Result, Verdict

__all__ = ["DeployReport", "Group", "Result", "Verdict", "assert_replays", "assert_resumes", "check_resume", "replay"]
