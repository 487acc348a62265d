"""What rbnas chooses for a training when the user leaves it out."""
