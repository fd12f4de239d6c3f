"""A key for a side effect that is the same when a cut-off attempt runs again."""

import hashlib
import json

from google.adk.agents.context import Context


def idempotency_key(context: Context, effect: str = "") -> str:
    """A key to give a payment provider, so that it carries out a repeated request only once.

    It is the same whenever one run of a node, or one tool call, is repeated. It differs for each pass of a loop.

    Args:
        context: The `ctx` of a node, or the `tool_context` of a tool.
        effect: A name that tells several side effects of one node or tool apart.

    Returns:
        32 hexadecimal digits.
    """
    session, call_id = context.session, context.function_call_id
    # Some models use one id for many calls. A tool that is itself a node has no stored call, and a random id.
    calls_with_this_id = sum(
        call.id == call_id
        for event in (session.events if call_id else ())
        if event.invocation_id == context.invocation_id
        for call in event.get_function_calls()
    )
    place = [call_id, calls_with_this_id] if calls_with_this_id else context.node_path
    parts = [session.app_name, session.user_id, session.id, context.invocation_id, place, effect]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
