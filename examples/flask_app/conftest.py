import os

os.environ["BOARD_TOKEN"] = "a-token-for-the-tests"
