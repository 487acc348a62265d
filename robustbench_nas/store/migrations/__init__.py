"""Reading what earlier releases stored, with a file for each step. Other code knows only today's formats."""
