"""The backend for a home on this machine. A function named as a verb carries it out."""
