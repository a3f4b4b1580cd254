"""The nodes and pods of a running cluster, as a snapshot."""
