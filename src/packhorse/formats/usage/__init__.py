"""Jobs' past use, as other systems record it."""
