"""Finding the object that a phrase refers to, with RefCLIP."""
