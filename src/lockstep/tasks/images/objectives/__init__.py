"""One file for each type of label. Nothing here imports the rest of the image task."""
