site_name: neurobench-temporal
site_dir: build/site
strict: true
theme: readthedocs
validation:
  nav:
    omitted_files: warn
nav:
  - index.md
  - Test a neuron: [tutorial.md, running.md, plugins.md, studies.md, reports.md, energy.md]
  - Model my signal:
      [own-data.md, formats.md, objectives.md, encoders.md, readouts.md, datasets.md, probe.md,
       trained-models.md, export.md]
  - Build on the layer: [layer.md, backends.md, libraries.md, speed.md, speed-matrix.md]
  - Reproduce the paper: [results.md, records.md, tasks.md, methods.md, models.md, differences.md]
  - Reference: [reference.md, api.md, catalogue.md, run-format.md, architecture.md, contributing.md]
