"""Describes a document once, and from that reads it, writes it, reports its problems and gives its JSON Schema."""
