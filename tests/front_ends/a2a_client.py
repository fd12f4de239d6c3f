"""A2A's JSON-RPC, in the version of the installed SDK."""

import json
import uuid

from session_store.serving.a2a.sdk import IS_0_3

METHODS = {
    "send": ("message/send", "SendMessage"),
    "stream": ("message/stream", "SendStreamingMessage"),
    "get": ("tasks/get", "GetTask"),
    "cancel": ("tasks/cancel", "CancelTask"),
    "subscribe": ("tasks/resubscribe", "SubscribeToTask"),
    "list": (None, "ListTasks"),
}


class Refused(Exception):
    pass


def message(part, **fields):
    part = {"text": part} if isinstance(part, str) else part
    return {"messageId": str(uuid.uuid4()), "role": "user" if IS_0_3 else "ROLE_USER", "parts": [part]} | fields


def reply_to(task, response):
    [call] = [part for part in task["status"]["message"]["parts"] if "data" in part]
    data = {"id": call["data"]["id"], "name": call["data"]["name"], "response": response}
    return message(
        {"data": data, "metadata": {"adk_type": "function_response"}}, taskId=task["id"], contextId=task["contextId"]
    )


def state(task):
    return task["status"]["state"].lower().removeprefix("task_state_").replace("-", "_")


def outcome(task):
    return state(task), [
        part["text"] for each in task.get("artifacts") or () for part in each["parts"] if "text" in part
    ]


class Client:
    def __init__(self, http, url, **headers):
        self._http, self._url, self.headers = http, url, headers | ({} if IS_0_3 else {"A2A-Version": "1.0"})

    async def call(self, method, **params):
        """Each result of the response."""
        body = {"jsonrpc": "2.0", "id": 1, "method": METHODS[method][not IS_0_3], "params": params}
        text = (await self._http.post(self._url, json=body, headers=self.headers)).raise_for_status().text
        frames = [line[5:] for line in text.splitlines() if line.startswith("data:")] or [text]
        results = []
        for frame in map(json.loads, frames):
            if "error" in frame:
                raise Refused(frame["error"]["code"], frame["error"]["message"])
            result = frame["result"]
            results.append(next(iter(result.values())) if len(result) == 1 else result)
        return results

    async def send(self, message, *, waits=True):
        configuration = {"blocking": waits} if IS_0_3 else {"returnImmediately": not waits}
        return (await self.call("send", message=message, configuration=configuration))[0]

    async def get(self, task):
        return (await self.call("get", id=task["id"]))[0]

    async def cancel(self, task):
        return (await self.call("cancel", id=task["id"]))[0]
