"""Workflows. A step is an ordinary job, plus a row in the step table that holds its edges.

A step that waits for its parents is `blocked`. Only a transaction that has locked the workflow's
row counts endings, releases steps or skips them. A transaction that cannot get that lock stores its
endings as step events, which the next holder of the lock reads first. So no ending is lost, and no
ending is counted twice.
"""
