# @package hydra
# Takes the place of Hydra's file of this name, so that its output folder is the run's.
run:
  dir: ${run_dir}
sweep:
  dir: ${hydra.run.dir}
  subdir: ""  # empty names a job by its swept values
