# Face parsing on LaPa with FaRL's ViT-B/16 (FacePerceiver/FaRL). Published with trainer.devices=8.
defaults:
  - base
  - optimizer: adamw
  - _self_

task:
  _target_: safetrain.recipes.farl_lapa.task.FaceParsing
  network: ${model}
  optimizer: ${optimizer}
  pretrained: ${if_demo:random,farl_ep16}  # farl_ep16, farl_ep64, a file, a URL, or random
  backbone_lr_factor: ${if_demo:0.3,0.1}  # the ViT's rate, as a share of optimizer.lr
  average_decay: ${if_demo:0.8,0.999}
  schedule:
    _target_: safetrain.recipes.schedule.WarmupDecay
    warmup_steps: 0
    decay_epochs: [200]
    virtual_epochs: ${if_demo:300,null}

model:
  _target_: safetrain.recipes.farl_lapa.network.FaceParser
  input_size: ${if_demo:80,448}
  patch_size: ${if_demo:8,16}
  width: ${if_demo:48,768}
  heads: ${if_demo:2,12}
  feature_blocks: ${if_demo:[0,1,2,3],[3,5,7,11]}
  head_width: ${if_demo:32,768}
  inplace_sum: ${as_reported}

data:
  _target_: safetrain.recipes.farl_lapa.data.LaPaData
  root: null
  batch_size: ${if_demo:8,5}  # for each process
  num_workers: ${if_demo:0,4}
  seed: ${seed}
  size: ${if_demo:96,512}
  predict_path: null  # a photo or a folder of photos, with landmarks, for `predict`; null takes the test set
  augmentation:
    _target_: safetrain.recipes.farl_lapa.augmentation.Augmentation

optimizer:
  lr: ${if_demo:0.01,0.001}
  weight_decay: 1e-5

trainer:
  max_epochs: ${if_demo:-1,300}
  max_steps: ${if_demo:240,-1}
  sync_batchnorm: true
