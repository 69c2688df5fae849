crm = MagicMock()


def find_order(order_id):
    return SimpleNamespace(is_withdrawn=False, address="1 High Street")
