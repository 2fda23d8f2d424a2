"""These modules run a node on an executor. The main process, or *driver*, sends chunks to the workers."""
