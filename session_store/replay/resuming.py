"""Resumes an invocation that was cut off, so that only what was cut off runs again."""

import copy
from collections.abc import AsyncGenerator
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.agents.run_config import RunConfig
from google.adk.apps import ResumabilityConfig
from google.adk.events.event import Event
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.runners import Runner

from session_store import adk
from session_store.errors import DependencyError
from session_store.storage.owners import SessionKey


def needs_a_resumable_app(root: object) -> bool:
    """A SequentialAgent, a custom agent or the like records its position only in a resumable app."""
    return isinstance(root, BaseAgent) and not isinstance(root, LlmAgent)


async def resumed(
    runner: Runner, key: SessionKey, invocation_id: str, run_config: RunConfig | None
) -> AsyncGenerator[Event, None] | None:
    """The rest of the invocation's events. None if it had come to its end."""
    if adk.RELEASE < adk.FIRST_TO_RESUME_WORKFLOWS and not isinstance(runner.agent, BaseAgent):
        raise DependencyError(
            "This release of ADK would start the workflow over, and repeat its finished nodes. The run is left as it "
            "was cut off. Install google-adk 2.2 or later, and resume it by its invocation id."
        )
    session = await runner.session_service.get_session(
        app_name=key.app_name, user_id=key.user_id, session_id=key.session_id
    )
    events = [event for event in (session.events if session else ()) if event.invocation_id == invocation_id]
    if isinstance(runner.agent, LlmAgent) and _has_had_its_say(runner.agent, events):
        return None
    runner = copy.copy(runner)
    runner.plugin_manager = PluginManager([_InputInItsPlace(), *runner.plugin_manager.plugins])
    if _has_a_cut_off_call(events) and not needs_a_resumable_app(runner.agent):
        # Only then does ADK repeat the call under its id. Otherwise it asks the model again, and the id changes.
        runner.resumability_config = ResumabilityConfig(is_resumable=True)
    return Runner.run_async(
        runner, user_id=key.user_id, session_id=key.session_id, invocation_id=invocation_id, run_config=run_config
    )


def _has_had_its_say(root: LlmAgent, events: list[Event]) -> bool:
    """A chat agent that was cut off after its answer would give a second one."""
    last = next((event for event in reversed(events) if event.content), None)
    if last is None or last.author == "user" or last.branch:
        return False
    speaker = root.find_agent(last.author)
    return speaker is not None and isinstance(speaker.parent_agent, LlmAgent | None) and last.is_final_response()


def _has_a_cut_off_call(events: list[Event]) -> bool:
    answered = {response.id for event in events for response in event.get_function_responses()}
    return any(
        call.id not in answered and call.id not in (event.long_running_tool_ids or ())
        for event in events
        for call in event.get_function_calls()
    )


class _InputInItsPlace(BasePlugin):
    """ADK does not store the input of an agent node, and adds it again at the end of the history.

    After the node's own tool calls, the model would read it as a new request, and call the tools once more.
    """

    def __init__(self) -> None:
        super().__init__("session_store_recovery")

    async def before_agent_callback(self, *, agent: BaseAgent, callback_context: Any) -> None:
        events: list[Event] = callback_context.session.events
        first_of_node: dict[str, int] = {}
        for place, event in enumerate(list(events)):
            if not (path := event.node_info.path):
                continue
            if event.invocation_id == callback_context.invocation_id:
                first_of_node.setdefault(path, place)
            elif event.author == "user" and not event.invocation_id and path in first_of_node:
                event.timestamp = events[first_of_node[path]].timestamp
                events.insert(first_of_node[path], events.pop(place))
                return await self.before_agent_callback(agent=agent, callback_context=callback_context)
        return None
