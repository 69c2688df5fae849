order, card = 7, "4000"
