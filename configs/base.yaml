# The keys of every config. In the other files, if_demo takes the demo's value and then the full-size one.
seed: 1
output_dir: null  # null: a new folder under runs/
demo: ${is_null:${oc.select:data.root,given}}
as_reported: false  # true builds the setup with the fault that was reported
checkpoint_minutes: 15  # last.ckpt is also written before each validation and at each epoch's end

trainer:  # any argument of lightning.Trainer
  _target_: lightning.Trainer
  accelerator: auto
  devices: 1
  num_sanity_val_steps: 0
  log_every_n_steps: ${if_demo:5,50}
  enable_model_summary: false
