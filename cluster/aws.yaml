# ray up cluster/aws.yaml, from the repository's root: a CPU head, and up to four nodes of four GPUs,
# which start when a run asks for them. `ray dashboard cluster/aws.yaml` then forwards port 8265.
cluster_name: distmc
auth_mode: token  # `ray up` sends the nodes your ~/.ray/auth_token
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # one zone, because nodes all-reduce gradients at every step
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # its cores are for the driver, which reads the ratings and evaluates
    node_config:
      InstanceType: m6i.4xlarge
      # Ray's default image is too old for torch. This is AWS's latest with NVIDIA's driver.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      # Replace with your profile. It needs EC2, the bucket, ssm:GetParameters, and iam:PassRole for the workers' role.
      IamInstanceProfile: {Name: distmc-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: {Name: distmc-workers}  # replace; it needs access to the bucket

file_mounts:
  ~/distmc: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]
# Each command runs in a new shell that reads ~/.bashrc, and all run again at the next `ray up`.
# After the last of `setup_commands`, `python3` is the virtual environment's, which has no uv.
setup_commands:
  - /usr/bin/python3 -m pip install --user uv
  - ~/.local/bin/uv venv --allow-existing --python 3.14 ~/venv
  - cd ~/distmc && ~/.local/bin/uv pip install --python ~/venv --constraint constraints.txt '.[s3]'
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc
head_setup_commands:
  - cd ~/distmc && ~/.local/bin/uv pip install --python ~/venv --constraint constraints.txt boto3

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
