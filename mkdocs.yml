site_name: npipeline
site_description: A streaming pipeline engine, and the pytest plugin that proves its failure handling.
strict: true
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site; Pygments highlights at build time
nav:
  - index.md
  - tutorial.md
  - How-to guides:
      - how-to/sweep-a-job.md
      - how-to/fixtures.md
      - how-to/findings.md
      - how-to/ci.md
      - how-to/nightly-api.md
      - how-to/backfill.md
      - how-to/oauth.md
      - how-to/paid-api.md
      - how-to/replay.md
      - how-to/worker.md
  - Explanations:
      - explanation/sweep.md
      - explanation/real-findings.md
      - explanation/delivery.md
      - performance.md
      - architecture.md
  - Reference:
      - reference/exploration.md
      - reference/testing.md
      - reference/virtual-time.md
      - reference/adapters.md
      - reference/graphs.md
      - reference/time.md
      - reference/workers.md
      - reference/composition.md
      - reference/context.md
      - reference/resilience.md
      - reference/dead-letters.md
      - reference/checkpoints.md
      - reference/checkpoint-format.md
      - reference/executors.md
      - reference/observability.md
      - reference/connectors.md
      - reference/csv-and-json.md
      - reference/sql.md
      - reference/http.md
      - reference/brokers.md
      - reference/documents.md
      - reference/cli.md
      - reference/dotnet.md
  - API:
      - api/index.md
      - api/npipeline.md
      - api/connectors.md
      - api/documents.md
      - api/telemetry.md
      - api/extend.md
      - api/cli.md
      - api/pytest.md
hooks:
  - docs/check_reference.py
exclude_docs: |
  *.py
  __pycache__/
validation:
  anchors: warn
  omitted_files: warn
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
