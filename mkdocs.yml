site_name: jaxswarm
strict: true
theme: readthedocs
hooks: [docs/hooks.py]
exclude_docs: "/*.py"
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            heading_level: 3
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
nav:
  - index.md
  - Tasks:
      - searching.md
      - fits.md
      - designs.md
      - simulators.md
      - training.md
      - sweeps.md
      - plots.md
      - moving.md
  - Methods:
      - portfolio.md
      - architecture.md
      - pso.md
      - topology.md
      - smartswarm.md
      - aio.md
      - benchmarks.md
  - Reference:
      - reference.md
      - api.md
      - objectives.md
      - cli.md
      - files.md
      - backends.md
      - CHANGELOG.md
