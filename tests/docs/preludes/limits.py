prompt, source, target, cents = "Summarise this.", 1, 2, 500
