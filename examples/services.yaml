# `adk web` and `adk api_server` look for this file, or a services.py, in the folder of agents.
# Runs are then durable, unless the URL has ?durable=false.
# ADK passes no options from here. Put them in the URL: store+sqlite:///sessions.db?max_depth=50
services:
  - {scheme: store+sqlite, type: session, class: session_store.service_from_uri}
  - {scheme: store+postgresql, type: session, class: session_store.service_from_uri}
  - {scheme: store+mysql, type: session, class: session_store.service_from_uri}
