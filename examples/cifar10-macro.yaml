# A short CIFAR-10 search on a half-width NAS-Bench-Macro supernet, sized for a CPU:
#   raynas search examples/cifar10-macro.yaml --data cifar10_train.parquet --out runs/macro
space: nasbench-macro
scale: {width: 16}
training: {epochs: 12, flip: true}
search: {evaluations: 300}
