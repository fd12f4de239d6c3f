"""How a conversation with a generated agent has ended, in a form that two of them can be compared in."""

import collections
import json
import re

from session_store.operations import list_runs

# Conversations share no state, and how they end does not depend on how long a replica is frozen.
STEADY = ("app_state", "race", "handled_timeout", "first_wins", "stops_a_sibling")


def without_ids(text):
    """Also without the numbers of a node's runs, which parallel branches take in their order of arrival."""
    return re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<=@)\d+", "", text)


async def ending(service, seed, user_id, effects=()):
    key = {"app_name": f"generated_{seed}", "user_id": user_id, "session_id": "s"}
    session, runs = await service.get_session(**key), (await list_runs(service, **key)).items
    given = collections.defaultdict(set)
    for _, name, effect_key, arguments in (effect for effect in effects if effect[0] == user_id):
        given[effect_key].add(json.dumps([name, arguments], sort_keys=True))
    shown = {"author", "branch", "node_info", "content", "output", "error_code", "custom_metadata"}
    events = [event.model_dump_json(include=shown) for event in session.events if not event.actions.agent_state]
    return {
        "events": sorted(map(without_ids, events)),
        "state": without_ids(json.dumps(session.state, sort_keys=True)),
        "effects": sorted(sorted(map(without_ids, each)) for each in given.values()),
        "runs": [(run.status, run.error) for run in runs],
    }
