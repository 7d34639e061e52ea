from server.serving import serve  # noqa: F401 (a fixture)
