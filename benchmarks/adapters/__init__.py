"""One adapter per system. Each runs in its system's environment, under `serve.py` or `serve.cjs`.

An adapter is made from a URL, the function `seen`, and its settings. It has:

    connect()             optional; called before anything else
    install()             create the tables
    enqueue(text)         store one job; in Python `aenqueue` is the async form, and either may lack
    enqueue_many(texts)   store many, in the fastest way that the system has
    work()                run a worker for ever, whose handler calls `seen(text)` for each job

In Python the other methods may be plain or async.
"""
