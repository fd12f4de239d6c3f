"""`adk run` looks for this file inside the agent's folder."""

import session_store

session_store.register()
