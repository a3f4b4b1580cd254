"""Converts Kubernetes manifests into jobs, and a cluster's nodes and pods into a snapshot."""
