site_name: rbnas
# This folder links to the repository's own pages, so that the same links work on the site and as plain Markdown.
docs_dir: .mkdocs
site_dir: build/site
use_directory_urls: false
exclude_docs: |
  __pycache__/
theme: readthedocs
validation:
  links:
    anchors: warn
markdown_extensions:
  - toc:
      slugify: !!python/name:markdown.extensions.toc.slugify_unicode
nav:
  - README.md
  - Tutorials:
      - docs/tutorials/budget.md
      - docs/tutorials/evaluate.md
      - docs/tutorials/defense.md
      - docs/tutorials/op.md
  - How to:
      - docs/time-budgets.md
      - docs/evaluating.md
      - docs/inputs.md
      - docs/threats.md
      - docs/analysis.md
      - docs/certifying.md
      - docs/training.md
      - docs/searching.md
      - docs/strategies.md
      - docs/grids.md
      - docs/reports.md
      - docs/python.md
      - docs/plugins.md
      - docs/clusters.md
      - docs/devices.md
  - Method and figures:
      - docs/method.md
      - docs/attack-method.md
      - docs/performance.md
      - reports/README.md
  - Reference:
      - docs/reference/commands.md
      - docs/reference/grid-keys.md
      - docs/reference/python.md
      - docs/reference/warnings.md
      - docs/formats.md
      - CHANGELOG.md
  - Developing:
      - docs/architecture.md
      - DEVELOPERS.md
