"""The kinds of stage. Each is a subclass of `Stage` in a module here, which is found by itself."""
