from endpoints import endpoint
from serving import server

__all__ = ["endpoint", "server"]
