"""For a new run that resumes an invocation whose earlier run was cut off in a tool, and has no journal."""

from typing import Any

from google.adk.apps import ResumabilityConfig


def repeat_under_their_ids(invocation: Any) -> None:
    """ADK repeats an unanswered call only in a resumable app. Otherwise it asks the model again, and the new call
    has another idempotency key.
    """
    answered: set[str | None] = set()
    for event in reversed(invocation.session.events):
        if event.invocation_id != invocation.invocation_id:
            continue
        if event.long_running_tool_ids or event.isolation_scope:
            return  # Earlier calls may be waiting for this question, or for this task agent.
        answered.update(response.id for response in event.get_function_responses())
        if any(call.id not in answered for call in event.get_function_calls()):
            invocation.resumability_config = ResumabilityConfig(is_resumable=True)
            return
