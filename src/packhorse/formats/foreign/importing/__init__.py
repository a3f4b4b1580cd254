"""What every importer works with: a file that remembers what was read of it, and a job that is being drafted."""
