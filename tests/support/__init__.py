"""What the tests share: database servers, fixtures, a faulty network, and sample projects."""
