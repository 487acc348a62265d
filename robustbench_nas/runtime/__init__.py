"""What a computation runs on and with: devices, seeds and precision."""
