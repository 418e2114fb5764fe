defaults:
  - _self_
  - model: b0
  - recipe: default
  - privacy: "off"
  - partition: folder
task: covid
