site_name: sgd_vce
site_description: SGD with a vanishing, correlated gradient error, in JAX
strict: true
use_directory_urls: false  # so that the site opens from a folder, with no server
hooks: [docs/hooks.py]
exclude_docs: "*.py\n!examples/**/*.py"
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/signatures.py]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: []  # docs/signatures.py chooses the members
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}

nav:
  - Home: index.md
  - start.md
  - Simulation:
      - model.md
      - simulation.md
      - data-problems.md
      - coverage.md
      - control-variate.md
      - tuning.md
  - Larger studies:
      - sweeps.md
      - storage.md
      - plots.md
      - accelerators.md
      - clusters.md
  - Your own data:
      - fitting.md
      - baselines.md
      - optax.md
  - Theory:
      - limit.md
      - kernels.md
      - exact-moments.md
      - bounds.md
      - assumptions.md
      - replication.md
  - Reference:
      - experiment-file.md
      - benchmarks.md
      - changelog.md
  - For developers:
      - extending.md
      - architecture.md
