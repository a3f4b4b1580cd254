"""Kubernetes manifests as jobs, and a cluster's nodes and pods as a snapshot."""
