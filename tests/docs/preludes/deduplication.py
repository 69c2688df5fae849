request_id = "a1"
