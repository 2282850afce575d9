"""What lies on disk, and how earlier formats of it are upgraded."""
