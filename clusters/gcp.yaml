# ray up --no-restart clusters/gcp.yaml
# Name your project, and a disk image with Docker and NVIDIA's driver and container toolkit.
cluster_name: raynas
auth_mode: token
max_workers: 20
idle_timeout_minutes: 2
auth:
  ssh_user: ubuntu
docker:
  image: raynas # see Dockerfile; push it where the nodes can pull it
  container_name: raynas
provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: my-project
available_node_types:
  head:
    resources: {CPU: 0} # it runs the driver and the discriminator
    node_config:
      machineType: n2-standard-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/my-project/global/images/my-image
  gpu:
    min_workers: 1
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      machineType: g2-standard-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/my-project/global/images/my-image
      scheduling:
        - onHostMaintenance: TERMINATE
  gpu-spot:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 8, GPU: 1}
    node_config:
      machineType: g2-standard-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/my-project/global/images/my-image
      scheduling:
        - {preemptible: true, onHostMaintenance: TERMINATE}
head_node_type: head
# Ray's defaults would install a nightly Ray, and open the dashboard on every interface.
setup_commands: []
head_setup_commands:
  - pip install --user google-api-python-client cryptography
head_start_ray_commands:
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
