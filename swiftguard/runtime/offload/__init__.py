"""What is kept in host memory."""
