request_id = ContextVar("request_id", default="a1")
