"""What differs between a2a-sdk 0.3, whose types are Pydantic models, and 1.x, whose types are protocol buffers."""

import importlib
import json
from typing import Any

from a2a import types
from a2a.utils import errors

IS_0_3 = hasattr(types.Task, "model_fields")


def _state(name: str) -> Any:
    return getattr(types.TaskState, name if IS_0_3 else f"TASK_STATE_{name.upper()}")


WORKING, COMPLETED, FAILED, CANCELED = map(_state, ("working", "completed", "failed", "canceled"))
UNDER_WAY = (_state("submitted"), WORKING)
TERMINAL = (COMPLETED, FAILED, CANCELED, _state("rejected"))


def error(name: str, message: str) -> Exception:
    """One that reaches the client as the protocol's error of that name."""
    made: Exception
    if IS_0_3:
        made = errors.ServerError(getattr(types, name)(message=message))
    else:
        made = getattr(errors, name)(message=message)
    return made


def metadata(task: Any, key: str) -> Any:
    return task.metadata[key] if task.metadata and key in task.metadata else None


def set_metadata(task: Any, key: str, text: str) -> None:
    if task.metadata is None:
        task.metadata = {}
    task.metadata[key] = text


def parts_as_text(message: Any) -> str:
    """The same for equal parts, in any process."""
    if IS_0_3:
        return json.dumps([part.model_dump(mode="json") for part in message.parts], sort_keys=True)
    to_dict = importlib.import_module("google.protobuf.json_format").MessageToDict
    return json.dumps([to_dict(part) for part in message.parts], sort_keys=True)


def status(state: Any, message: Any = None) -> Any:
    made = types.TaskStatus(state=state, message=message)
    if not IS_0_3:
        made.timestamp.GetCurrentTime()  # Lists of tasks are ordered by it.
    return made


def status_message(task: Any) -> list[Any]:
    has_one = task.status.message is not None if IS_0_3 else task.status.HasField("message")
    return [task.status.message] if has_one else []


def last_update(task: Any, state: Any, text: str | None = None) -> Any:
    message = None
    if text:
        role = types.Role.agent if IS_0_3 else types.Role.ROLE_AGENT
        part = types.Part(types.TextPart(text=text)) if IS_0_3 else types.Part(text=text)
        message = types.Message(message_id=f"{task.id}-end", role=role, parts=[part])
    final = {"final": True} if IS_0_3 else {}
    return types.TaskStatusUpdateEvent(
        task_id=task.id, context_id=task.context_id, status=status(state, message), **final
    )


def as_updates(task: Any) -> list[Any]:
    """For a handler that has the task already, and would not take it again."""
    ids = {"task_id": task.id, "context_id": task.context_id}
    final = {"final": task.status.state not in UNDER_WAY} if IS_0_3 else {}
    artifacts = [types.TaskArtifactUpdateEvent(**ids, artifact=each) for each in task.artifacts or ()]
    return [*artifacts, types.TaskStatusUpdateEvent(**ids, status=task.status, **final)]


def request_with(message: Any) -> Any:
    return (types.MessageSendParams if IS_0_3 else types.SendMessageRequest)(message=message)


async def push(sender: Any, task: Any, event: Any) -> None:
    await (sender.send_notification(task) if IS_0_3 else sender.send_notification(task.id, event))
