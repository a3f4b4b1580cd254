"""Converts the nodes and pods of a running Kubernetes cluster into a snapshot."""
