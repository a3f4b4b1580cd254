"""Private. Cell in, plan out: filter, score, pick. Pure."""
