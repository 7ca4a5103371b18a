# A plain LightningModule and LightningDataModule. 24 samples: 6 batches in an epoch on one rank, 3 on two
task:
  _target_: toys.OwnModule
  net: {_target_: toys.network}
data:
  _target_: toys.OwnData
trainer:
  accelerator: cpu
  max_epochs: 3
