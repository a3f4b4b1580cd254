"""What all commands share: options, tables, progress bars, and the reporting of errors."""
