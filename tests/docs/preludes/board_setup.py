os = SimpleNamespace(environ={"BOARD_TOKEN": "sixteen letters or more"})
