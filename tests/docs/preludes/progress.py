count, sentences, translate_sentence = 3, ["Hello."], str.upper
