rows, handle = 3, welcome.enqueue(7)
