gateway = MagicMock()
