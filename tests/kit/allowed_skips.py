"""The restart scenarios that old ADK releases fail on their own in-memory service."""

import google.adk

# A scenario that is itself broken would be skipped everywhere, so only these may be.
SCENARIOS_THAT_ADK_FAILS = {
    "2.0.0": {
        "restart.failed_node",
        "restart.killed_in_mid_run",
        "restart.llm_node_with_text",
        "restart.llm_node_with_output_schema",
        "restart.sub_agent_results_stay_private",
        "restart.long_running_tool",
        "restart.compaction",
    },
    "2.11.0": {"restart.sub_agent_results_stay_private"},
}


def may_skip(check_name):
    return check_name in SCENARIOS_THAT_ADK_FAILS.get(google.adk.__version__, ())
