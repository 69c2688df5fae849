user = SimpleNamespace(id=7, cron="@daily", zone="Europe/Paris")
report = receipt
