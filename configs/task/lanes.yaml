# @package _global_
task:
  _target_: safetrain.recipes.culane.task.LaneDetection
  network: ${model}
  optimizer: ${optimizer}
  pretrained: ${if_demo:random,ResNet50_Weights.IMAGENET1K_V1}  # the backbone: a name, file or URL, or `random`
  schedule:
    _target_: safetrain.recipes.culane.schedule.WarmupPoly
    warmup_steps: ${if_demo:30,500}

model:
  width: ${if_demo:8,64}
  input_size: ${data.image_size}
  inplace_messages: ${as_reported}

optimizer:
  weight_decay: 1e-4

trainer:
  max_epochs: ${if_demo:-1,12}
  check_val_every_n_epoch: ${if_demo:5,1}
  sync_batchnorm: true
