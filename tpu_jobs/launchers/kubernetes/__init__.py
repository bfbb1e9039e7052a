"""Slices as Jobs of a Kubernetes cluster with TPU nodes, such as GKE."""
