email, renews_at = "user@example.com", datetime.now(UTC) + timedelta(30)
