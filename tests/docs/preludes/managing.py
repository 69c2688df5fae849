jobs.send("renders", 1)
