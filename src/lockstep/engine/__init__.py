"""The one training loop, and all that it needs. It knows tasks only through their protocol."""
