site_name: jaxprob
site_description: Maximum-likelihood and MAP estimates for any JAX likelihood
use_directory_urls: false # so that site/index.html works without a server
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks.py:Docstrings]
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            separate_signature: true
            show_labels: false
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            merge_init_into_class: true

nav:
  - Home: index.md
  - getting-started.md
  - notebooks.md
  - coming-from.md
  - Writing a model:
      - models.md
      - densities.md
      - formulas.md
  - Tasks:
      - fitting.md
      - diagnosis.md
      - uncertainty.md
      - penalties.md
      - hierarchies.md
      - sampling.md
      - batches.md
      - large-data.md
      - experiments.md
      - plots.md
      - files.md
      - scikit-learn.md
      - command-line.md
  - Reference:
      - reference/jaxprob.md
      - reference/results.md
      - reference/models.md
      - reference/priors.md
      - reference/logpdf.md
      - reference/solvers.md
      - reference/plots.md
      - reference/sklearn.md
  - The project:
      - limits.md
      - benchmarks.md
      - architecture.md
