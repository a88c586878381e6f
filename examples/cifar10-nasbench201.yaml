# PDNAS on NAS-Bench-201 (the paper's section 4.2), with the benchmark's supernet recipe:
#   raynas search examples/cifar10-nasbench201.yaml --out RUN
space: nasbench201
method: pdnas-paper
objectives: [accuracy]
data: {source: cifar10, validation: 0.5}
training: {epochs: 250, batch: 64, learning_rate: 0.025, label_smoothing: 0, flip: true}
shrinking: {warmup: 0.16, stages: 10, paths: 200}  # after 40 epochs, and then about every 20
search: {evaluations: 1000, population: 50}
