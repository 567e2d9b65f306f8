# `tox -e docs` builds the site. Its navigation comes from docs/index.md, so list a new page there.
site_name: Oarlock
site_description: Runs distributed training jobs on one machine, on Kubernetes or on Slurm
strict: true
# So that the built pages also open straight from disk.
use_directory_urls: false
hooks:
  - tools/mkdocs_hooks.py

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # Or every page would load fonts from Google.
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.prune
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

plugins:
  - search

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3
      # GitHub's rule for anchors, so that a link to a heading works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
