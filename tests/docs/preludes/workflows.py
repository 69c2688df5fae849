texts, export_id = ["one", "two"], 1
read_sitemap, find_download_link = lambda site: urls, lambda export_id: ""
