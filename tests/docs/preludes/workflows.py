send, verdicts = welcome, [True]
announce = alert = jobs.task(name="announce")(lambda: None)
sitemap, link_to = lambda site: urls, lambda export: ""


@jobs.task
def judge(page: Page) -> bool: ...
@jobs.task
def merge(summary: Summary, page: Page) -> Summary: ...
