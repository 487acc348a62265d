"""What surrounds the steps of a training: batches, checkpoints, history and recovery."""
