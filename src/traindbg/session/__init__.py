"""A live job's state, its orders and events, and both ends of the socket that carries them. Needs no torch."""
