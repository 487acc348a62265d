"""What a report says beyond accuracy at one eps: classes, distances, norms, corruptions and attacks."""
