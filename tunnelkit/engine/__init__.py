"""The engine behind every tunnel, its lifecycle and its reports."""
