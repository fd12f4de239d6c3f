"""The one place that stands between ADK and a model, a tool, a callback or a node. No SQL stands here."""
