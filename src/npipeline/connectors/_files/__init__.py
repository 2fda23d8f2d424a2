"""What the file formats share: finding, compressing, resuming and replacing a file.

A format subclasses `source.FileSource` and `sink.FileSink`, and only turns bytes into rows and
back; `formats` says how. Nothing here knows any one format.
"""
