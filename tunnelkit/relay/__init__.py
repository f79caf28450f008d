"""The way of a byte: from a client or a stream, through an upstream, onto a link."""
