# ray up --no-restart clusters/aws.yaml
# Name a security group that admits its own members, and SSH from you alone: the one that Ray
# would create admits SSH from everywhere.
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
  type: aws
  region: us-west-2
available_node_types:
  head:
    resources: {CPU: 0} # it runs the driver and the discriminator
    node_config:
      InstanceType: m6i.2xlarge
      SecurityGroupIds: [sg-0123456789abcdef0]
  gpu:
    min_workers: 1
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g5.2xlarge
      SecurityGroupIds: [sg-0123456789abcdef0]
  gpu_spot:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      InstanceType: g5.2xlarge
      SecurityGroupIds: [sg-0123456789abcdef0]
      InstanceMarketOptions: {MarketType: spot}
head_node_type: head
# Ray's defaults would install a nightly Ray, and open the dashboard on every interface.
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
