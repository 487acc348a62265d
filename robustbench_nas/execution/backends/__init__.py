"""The places where workers run: this process, other processes, and Slurm jobs."""
