"""Object storage through fsspec: data comes in, and results go out."""
