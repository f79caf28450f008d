"""The public faces of a tunnel. They pass the work to an engine, in this process or another."""
