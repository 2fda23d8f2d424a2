"""All file formats share this code, which finds, compresses, resumes and replaces files.

A format subclasses `source.FileSource` and `sink.FileSink`, and only converts bytes and rows.
"""
