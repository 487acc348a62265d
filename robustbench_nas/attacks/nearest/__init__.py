"""The search for each image's smallest adversarial perturbation."""
