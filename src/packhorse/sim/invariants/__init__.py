"""What must hold throughout a simulated run. Each check keeps its own accounts."""
