"""The session of an engine, whose work runs in this process or on Ray."""
