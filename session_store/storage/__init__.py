"""The statements: a SQLAlchemy Core default, and one module per database for what differs."""
