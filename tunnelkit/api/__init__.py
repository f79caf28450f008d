"""The public faces of a tunnel. They hold no state of their own, and call an engine."""
