"""The data path. A chunk goes link, download, share, upload, link; `node` joins them."""
