upload = mark_as_unsynced = str
