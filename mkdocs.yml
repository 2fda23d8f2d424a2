site_name: npipeline
site_description: A streaming pipeline engine, and the pytest plugin that proves its failure handling.
strict: true
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site; Pygments highlights at build time
hooks:
  - docs/check_reference.py
exclude_docs: |
  *.py
  __pycache__/
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            filters: ["!^_", "^__init__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
