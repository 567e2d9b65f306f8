"""What plugins implement. Each contract reads top to bottom in its own file."""
