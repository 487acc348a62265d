"""Getting a plan's stages done: the queue, the scheduler and its workers."""
