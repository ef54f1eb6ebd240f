"""Jobs, the store and sessions: local, remote and on Ray. It knows no experiment."""
