"""Converts the files of Kubernetes, Compose, Nomad and ECS into Packhorse jobs."""
