"""The steps of an upgrade or a rollback. Each works through a whole database in short transactions."""
