# Cream of the Crop: a found or published child, trained from scratch on ImageNet (microsoft/Cream)
defaults:
  - base
  - data: imagenet
  - optimizer: rmsprop_tf
  - _self_
  - model: cream_287

seed: 42

child:
  _target_: safetrain.recipes.cream.architectures.choose_child
  best_paths: null  # a search's best_paths.json or its folder; null takes the published child that `model` names
  place: 1

model:
  _target_: safetrain.recipes.cream.network.ChildNet
  architecture: ${child}
  num_classes: ${if_demo:6,1000}

task:
  _target_: safetrain.recipes.cream.retrain.Retraining
  network: ${model}
  optimizer: ${optimizer}
  schedule:
    _target_: safetrain.recipes.cream.schedules.RetrainingRate
    peak: ${optimizer.lr}
    virtual_epochs: ${if_demo:100,null}
  label_smoothing: 0.1
  average_decay: ${if_demo:0.8,0.9999}

data:
  _target_: safetrain.recipes.cream.data.CreamData
  sized_for: ${child}
  image_size: ${if_demo:64,null}
  eval_resize: null
  interpolation: bicubic
  batch_size: ${if_demo:32,128}
  drop_last: true
  augmentation:
    _target_: safetrain.recipes.cream.data.Augmentation
    rand_augment: rand-m9-mstd0.5

optimizer:
  lr: ${if_demo:0.004,0.064}
  weight_decay: 1e-5

trainer:
  max_epochs: ${if_demo:-1,510}
  max_steps: ${if_demo:180,-1}
