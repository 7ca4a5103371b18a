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
  max_flops: ${if_demo:100,600}

model:
  _target_: safetrain.recipes.cream.network.SuperNet
  space: ${budget}
  num_classes: 1000  # in the demo too: the classifier starts within 1/sqrt(classes), and with 6 it barely trains

task:
  _target_: safetrain.recipes.cream.search.Search
  network: ${model}
  optimizer: ${optimizer}
  schedule:
    _target_: safetrain.recipes.cream.schedules.linear_decay
    _partial_: true
  seed: ${seed}
  board_size: ${if_demo:5,10}
  meta_every: ${if_demo:20,200}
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
    min_area: ${if_demo:0.5,0.08}
    colour_jitter: ${if_demo:0.0,0.4}
    erasing: ${if_demo:0.0,0.2}

optimizer:
  lr: ${if_demo:0.08,1.0}
  nesterov: true
  weight_decay: 1e-4

trainer:
  max_epochs: ${if_demo:-1,120}
  max_steps: ${if_demo:280,-1}
