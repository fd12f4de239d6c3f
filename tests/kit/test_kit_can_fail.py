"""A service with one fault is caught, and the fault is named."""

import functools

import google.adk
import pytest

from session_store.testing.checks.fields import VARIANTS, EventSampler
from session_store.testing.checks.resume import resume
from session_store.testing.running.run_check import CHECKS, run_check
from session_store.testing.support.comparing import as_plain
from tests.kit import faulty
from tests.kit.allowed_skips import may_skip

# What the service loses, the scenario that it breaks, and the symptom that the report must describe.
RESUME_NEEDS = [
    ("node_info.path", "routed_approval", "starts over"),
    ("invocation_id", "routed_approval", "starts over"),
    ("events_without_content", "routed_approval", "finished nodes run again"),
    ("node_info.output_for", "use_as_output", "parent node that used run_node(use_as_output=True) runs again"),
    ("node_info.message_as_output", "llm_node_with_text", "yields None"),
    ("truthy_output", "dynamic_chain", "dynamic children run again"),
    ("falsy_output", "join_with_falsy_outputs", "joins get None in place of 0"),
    ("actions.route", "routed_approval", "stops silently"),
    ("route_type", "int_route", "default route"),
    ("isolation_scope", "task_sub_agent", "never gets back to the coordinator"),
    ("branch", "sub_agent_results_stay_private", "leak into its parent's prompt"),
    ("long_running_tool_ids", "long_running_tool", "long-running tool in a workflow runs again"),
    ("actions.agent_state", "sequential_agent", "skips its remaining agents"),
    ("error_code", "failed_node", "never retried"),
    ("author", "chat_history", "chat history is gone"),
    ("actions.rewind_before_invocation_id", "rewind", "leaves the history in place"),
    ("actions.state_delta", "rewind", "leaves the state in place"),
    ("actions.compaction", "compaction", "summarised again"),
    ("timestamp", "compaction", "summarised again"),
    ("append_order", "chat_history", "prompts are shuffled"),
]
CHECK_BY_LOSS = {"truthy_output": "output", "route_type": "actions.route"}
WORDS_BY_LOSS = {
    "events_without_content": "events without content were not stored",
    "truthy_output": "output was not stored",
    "falsy_output": "output was not stored",
    "route_type": "actions.route is '",
    "timestamp": "timestamp is ",
    "append_order": "append order was not kept",
}


# Runner.run of ADK 2.0.0 keeps an error in its thread, so only the missing turn shows.
SECOND_TURN_FAILS = "events is ['one', 'saw 1']" if google.adk.__version__ == "2.0.0" else "different loop"


def words_for(loss):
    return WORDS_BY_LOSS.get(loss, f"{loss} was not stored")


def run_lossy(check, url, loss):
    return run_check(CHECKS[check], functools.partial(faulty.Lossy, url, loss=loss))


@pytest.mark.parametrize(("loss", "symptom"), [(loss, symptom) for loss, _, symptom in RESUME_NEEDS])
def test_conformance_names_the_loss_and_nothing_else(loss, symptom):
    results = [run_check(check, functools.partial(faulty.lossy_memory, loss)) for check in resume]
    [failure] = [result for result in results if result.status != "passed"]
    assert (failure.name, failure.level) == (f"resume.{CHECK_BY_LOSS.get(loss, loss)}", "required")
    assert words_for(loss) in failure.detail
    assert symptom in failure.effect


@pytest.mark.parametrize(("loss", "scenario", "symptom"), RESUME_NEEDS)
def test_a_real_run_breaks_and_the_loss_is_named(shared_sqlite_url, loss, scenario, symptom):
    result = run_lossy(f"restart.{scenario}", shared_sqlite_url, loss)
    if result.status == "skipped":
        assert may_skip(result.name), result.detail
        pytest.skip(result.detail)
    assert result.status == "failed"
    cause = result.detail.partition("Cause: ")[2]
    assert words_for(loss) in cause
    assert symptom in cause


@pytest.mark.parametrize(
    ("loss", "check", "words"),
    [
        ("custom_metadata", "fields.every_event_field", "event.custom_metadata is None"),
        ("actions.end_of_agent", "fields.every_event_field", "event.actions.end_of_agent is None"),
        ("thought_signature", "fields.every_event_field", "event.content.parts[0].thought_signature is None"),
        ("thought_signature", "values.binary_parts", "thought_signature is None"),
        ("beyond_100_events", "contract.long_history", "is 100, not 120"),
    ],
)
def test_other_losses_are_named(shared_sqlite_url, loss, check, words):
    result = run_lossy(check, shared_sqlite_url, loss)
    assert result.status == "failed"
    assert words in result.detail


@pytest.mark.parametrize(
    ("service", "check", "words"),
    [
        (faulty.IgnoresConfig, "contract.get_session_config", "num_recent_events"),
        (faulty.OverwritesOnCreate, "contract.create_twice", "did not raise AlreadyExistsError"),
        (faulty.NeverDeletes, "contract.delete_session", "the deleted session is"),
        (faulty.ListsEveryone, "contract.list_sessions", "the sessions of user user"),
        (faulty.ListsNewestFirst, "contract.list_order", "oldest first"),
        (faulty.StoresPartialEvents, "contract.partial_events", "partial is None"),
        (faulty.DropsSharedState, "contract.state_scopes", "['user:appended'] is missing"),
        (faulty.DropsSharedState, "contract.temp_state", "temp:token in the handle is None"),
        (faulty.DropsSharedState, "writes.concurrent_shared_state", "['app:appended0'] is missing"),
        (faulty.SplitsBatches, "contract.append_events_is_atomic", "after a batch refused for a used id"),
        (faulty.SwallowsRefusals, "contract.append_to_a_deleted_session", "did not raise"),
        (faulty.SwallowsRefusals, "writes.stale_handle", "did not raise"),
        (faulty.SwallowsRefusals, "writes.racing_handles", "accepted appends is 3"),
        (faulty.SwallowsRefusals, "writes.different_event_under_a_used_id", "number of events is 1, not 2"),
        (faulty.ChangesTheHandleFirst, "writes.failed_append_leaves_the_handle", "temp:k"),
        (faulty.GivesNewIds, "writes.repeated_append", "['0', '0']"),
        (faulty.SortsByTimestamp, "writes.equal_timestamps", "order of events is '1302'"),
        (faulty.SortsByTimestamp, "writes.clock_steps_back", "order of events is '2301'"),
        (faulty.StuckAfterCancellation, "writes.cancelled_append", "another operation"),
        (faulty.StuckAfterCancellation, "writes.gathered_appends", "another operation"),
        (faulty.StuckAfterCancellation, "startup.cancelled_first_call", "another operation"),
        (faulty.StartsAlone, "startup.processes_start_together", "3 of 4 processes failed"),
        (faulty.ReadsTwice, "hosting.snapshot_beside_a_writer", "events, state"),
        (faulty.KeepsItsFirstLoop, "hosting.two_event_loops", "different loop"),
        (faulty.KeepsItsFirstLoop, "hosting.two_sync_runner_turns", SECOND_TURN_FAILS),
    ],
)
def test_a_broken_promise_is_named(shared_sqlite_url, service, check, words):
    result = run_check(CHECKS[check], functools.partial(service, shared_sqlite_url))
    assert result.status == "failed"
    assert words in result.detail


def unset_fields(value, path):
    if isinstance(value, dict):
        return [found for key, item in value.items() for found in unset_fields(item, f"{path}.{key}")]
    if isinstance(value, list):
        return [found for item in value for found in unset_fields(item, path)]
    return [path] if value is None else []


@pytest.mark.parametrize("variant", range(VARIANTS))
def test_the_walk_fills_every_field_of_the_installed_adk(variant):
    sampler = EventSampler(variant)
    event = as_plain(sampler.event())
    assert sampler.unknown_types == set()
    # Free-form values hold None on purpose, and an auth request is one real sample.
    on_purpose = ".snake_key", ".nothing", ".requested_auth_configs."
    assert [path for path in unset_fields(event, "event") if not any(p in path for p in on_purpose)] == []
