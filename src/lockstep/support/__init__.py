"""Errors, the console, files and the machine. Nothing here imports the rest of Lockstep."""
