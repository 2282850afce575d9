"""One task for whole images. An `Objective` says what their labels mean."""
