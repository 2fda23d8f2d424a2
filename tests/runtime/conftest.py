from runtime_kit import place  # noqa: F401
