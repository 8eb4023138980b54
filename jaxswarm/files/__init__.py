"""What is kept on disk: the format, its migrations, and the hash of contents."""
