"""An engine that signs in with the current token, which is in a file."""

import os
from importlib import import_module
from pathlib import Path

djangos = import_module(f"django.db.backends.{os.environ['KIND']}.base")


def token():
    return Path("token").read_text()


class DatabaseWrapper(djangos.DatabaseWrapper):
    def get_connection_params(self):
        params = super().get_connection_params()
        if params.pop("token_in") == "params":
            params["password"] = token()
        return params

    def get_new_connection(self, conn_params):
        where = self.settings_dict["OPTIONS"]["token_in"]
        if where == "driver":
            return self.Database.connect(**conn_params, password=token())
        extra = {"password": token()} if where == "connect" else {}
        return super().get_new_connection(conn_params | extra)
