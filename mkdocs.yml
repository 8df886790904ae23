site_name: bdgcnn
site_dir: site
use_directory_urls: false  # so that site/index.html can be read without a server
theme:
  name: readthedocs
  highlightjs: false
hooks: [scripts/build_manual.py]

# Paths start at the repository's root: the hook lays the site out in the same way.
nav:
  - README.md
  - Using it:
      - docs/measurement.md
      - docs/inputs.md
      - docs/config.md
      - docs/output.md
      - docs/targets.md
      - docs/training.md
      - docs/explain.md
      - docs/fractions.md
      - docs/systematics.md
      - docs/sets.md
      - docs/stress.md
      - docs/clusters.md
      - docs/export.md
      - docs/python.md
      - docs/api.md
  - Background:
      - docs/method.md
      - docs/posteriors.md
      - docs/performance.md
      - data/README.md
      - data/recipe/README.md
      - docs/development.md
      - CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            extensions: [scripts/build_manual.py:CommandsAsFunctions]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_signature_annotations: false
            show_source: false
