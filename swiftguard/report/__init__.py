"""What people read: lines on the terminal, and the HTML page."""
