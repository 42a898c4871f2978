# conda-forge has no Snakemake, so the packages come from pip, at the lock file's pins.
name: qmosaic
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  # PyPI has no wheel for this Python. The version must equal the pin, or pip would compile that.
  - immutables==0.21
  - pip
  - pip:
      - --constraint requirements.lock
      - --editable .
