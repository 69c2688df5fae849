from skiplock.codecs import Encrypted

os.environ["JOB_KEYS"] = Encrypted.new_key()
