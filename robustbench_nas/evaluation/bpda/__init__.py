"""Stand-ins that answer as a model does, but do not hide its gradients from attacks."""
