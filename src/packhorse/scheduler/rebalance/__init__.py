"""Plans moves that improve the placement of running tasks. Like the engine, it proposes and changes nothing."""
