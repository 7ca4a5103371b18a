# Cream of the Crop: the supernet search on ImageNet (microsoft/Cream)
defaults:
  - base
  - data: imagenet
  - optimizer: sgd
  - _self_

seed: 42

budget:  # millions of multiply-adds at 224 pixels; sets the depths and the resolution
  _target_: safetrain.recipes.cream.space.space_for_budget
  min_flops: 0
  max_flops: ${if_demo:150,600}

model:
  _target_: safetrain.recipes.cream.network.SuperNet
  space: ${budget}
  num_classes: ${if_demo:6,1000}

task:
  _target_: safetrain.recipes.cream.search.Search
  network: ${model}
  optimizer: ${optimizer}
  schedule:
    _target_: safetrain.recipes.cream.schedules.linear_decay
    _partial_: true
  seed: ${seed}
  meta_every: ${if_demo:10,200}
  demo: ${demo}
  as_reported: ${as_reported}

data:
  _target_: safetrain.recipes.cream.data.SearchData
  sized_for: ${budget}
  image_size: ${if_demo:64,null}
  eval_resize: null
  batch_size: ${if_demo:32,128}
  drop_last: true
  hold_out_every: ${if_demo:20,100}
  augmentation:
    _target_: safetrain.recipes.cream.data.Augmentation

optimizer:
  lr: ${if_demo:0.05,1.0}
  nesterov: true
  weight_decay: 1e-4

trainer:
  max_epochs: ${if_demo:-1,120}
  max_steps: ${if_demo:150,-1}
