channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu>=2.6  # PyPI's torch for Linux is a CUDA build of several GB
  - anywidget
  - cloudpickle
  - ipywidgets>=8.1.2
  - matplotlib-base
  - numpy
  - pip
  - tqdm
  - voila>=0.5.8
