# PCA as the textbooks have it. Large channels dominate, and virtual detectors may swap.
interval: null  # give it for `run`
model:
  matrix: covariance
  components: 0.99
  axes: principal
  half_life: null
