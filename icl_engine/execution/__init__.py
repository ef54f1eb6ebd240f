"""The run store, and the sessions that fill it: local, remote and on Ray. Nothing here knows an experiment."""
