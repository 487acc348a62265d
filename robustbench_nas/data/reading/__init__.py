"""Reading the files in which users keep their images and labels."""
