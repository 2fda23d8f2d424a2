"""`@pytest.mark.explore`."""
