request_id = "a1"
remind = jobs.task(name="remind")(lambda user_id, text: None)
